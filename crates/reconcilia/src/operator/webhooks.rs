//! Admission and conversion webhooks, their certificates, and the migration of stored objects.
//!
//! `admission` and `declared` hold what an author says, and `extension` makes `hooks` and `versions` of it. `manifests`
//! installs them, and `removal` takes them out. `server` answers the API server through `reviews`. `keeper` gets its
//! certificate from a `source`, and has each `registration` trust it.

mod admission;
mod authority;
mod declared;
mod extension;
mod hooks;
mod keeper;
mod manifests;
mod migration;
mod named;
mod registration;
mod removal;
mod reviews;
mod server;
mod source;
mod triggers;
mod versions;

pub use self::admission::{Admission, Review, Verdict};
pub(super) use self::{
    declared::DeclaredWebhooks,
    extension::{convert, extension, take_conversion},
};
