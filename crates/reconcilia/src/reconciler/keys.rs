//! How an author names the objects that a node observes.

use crate::object::Key;

/// What names the objects of an observed node: a `Key`, an `Option<Key>` or a `Vec<Key>`.
#[diagnostic::on_unimplemented(note = "an observed node's function returns a `Key`, an `Option<Key>` or a `Vec<Key>`")]
pub trait Keys: sealed::IntoKeys {}

impl Keys for Key {}
impl Keys for Option<Key> {}
impl Keys for Vec<Key> {}

mod sealed {
    use crate::object::Key;

    pub trait IntoKeys {
        fn into_keys(self) -> Vec<Key>;
    }

    impl IntoKeys for Key {
        fn into_keys(self) -> Vec<Key> {
            vec![self]
        }
    }

    impl IntoKeys for Option<Key> {
        fn into_keys(self) -> Vec<Key> {
            Vec::from_iter(self)
        }
    }

    impl IntoKeys for Vec<Key> {
        fn into_keys(self) -> Vec<Key> {
            self
        }
    }
}
