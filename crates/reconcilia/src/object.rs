//! Kinds, addresses and objects: the vocabulary of every other layer. Nothing here does I/O.

mod address;
mod allowance;
mod bucket;
mod dynamic_primary;
mod key;
mod kind;
mod layout;
mod memo;
mod meta;
mod namespaces;
mod object;
mod selector;
mod text;
mod type_name;

pub(crate) use self::{
    address::{Address, ClusterId},
    bucket::{Bucket, Buckets},
    key::{check_dns_label, check_dns_subdomain},
    kind::{escape, group_of, version_path},
    meta::Meta,
    namespaces::Namespaces,
    object::{DecodeError, Object},
    selector::{Selector, is_qualified_name},
    text::Packer,
    type_name::TypeName,
};
pub use self::{
    allowance::Allowance,
    dynamic_primary::DynamicPrimary,
    key::Key,
    kind::{Kind, KubeObject},
};
