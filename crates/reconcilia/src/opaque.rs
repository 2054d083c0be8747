//! `Debug` for public types whose insides are of no use to an author, or may hold a Secret's values.

use std::fmt;

use crate::{Claim, Context, Daemon, Operator, Outcome, Reader, Section, Watch};

macro_rules! opaque {
    ($($name:ident $(<$($lifetime:lifetime,)? $parameter:ident>)?),*) => {$(
        impl$(<$parameter>)? fmt::Debug for $name$(<$($lifetime,)? $parameter>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque!(Claim, Context<P>, Daemon<P>, Operator, Outcome<P>, Reader, Section<'_, P>, Watch);
