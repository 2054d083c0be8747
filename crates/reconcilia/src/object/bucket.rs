//! The fixed groups in which replicas share the primaries out.

use std::{
    fmt,
    ops::{BitAnd, BitOr, Sub},
};

use super::key::Key;

/// A number below [`Bucket::COUNT`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bucket(u8);

impl Bucket {
    pub const COUNT: usize = 64;
    pub const FIRST: Self = Self(0);

    /// The replicas of all releases must agree on this, so it cannot change. The uid has no part in it, since a primary
    /// that is made again must meet what its namesake has left.
    pub fn of(primary: &Key) -> Self {
        let hash = ring::digest::digest(&ring::digest::SHA256, primary.to_string().as_bytes());
        Self(hash.as_ref()[0] % Self::COUNT as u8)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let number = text.parse().ok().filter(|number| *number < Self::COUNT as u8);
        number.map(Self).filter(|bucket| bucket.to_string() == text)
    }

    pub fn number(self) -> u8 {
        self.0
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02}", self.0)
    }
}

/// A set of buckets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Buckets(u64);

impl Buckets {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    pub fn contain(self, bucket: Bucket) -> bool {
        self & bucket.into() != Self::NONE
    }

    /// Whether the bucket of `primary` is among them.
    pub fn cover(self, primary: &Key) -> bool {
        self == Self::ALL || self.contain(Bucket::of(primary))
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn iter(self) -> impl Iterator<Item = Bucket> {
        (0..Bucket::COUNT as u8).map(Bucket).filter(move |bucket| self.contain(*bucket))
    }

    /// Reads what `Display` writes. Whatever is no bucket is passed over.
    pub fn parse(text: &str) -> Self {
        text.split(',').filter_map(Bucket::parse).collect()
    }
}

impl fmt::Display for Buckets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(|bucket| bucket.to_string())).join(","))
    }
}

impl From<Bucket> for Buckets {
    fn from(bucket: Bucket) -> Self {
        Self(1 << bucket.0)
    }
}

impl FromIterator<Bucket> for Buckets {
    fn from_iter<T: IntoIterator<Item = Bucket>>(buckets: T) -> Self {
        buckets.into_iter().fold(Self::NONE, |all, bucket| all | bucket.into())
    }
}

impl BitOr for Buckets {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Buckets {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Buckets {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `printf shop/db | sha256sum` begins with ad, and `printf node-1 | sha256sum` with 35.
    #[test]
    fn the_bucket_of_a_primary_is_as_documented() {
        assert_eq!([Key::new("shop", "db"), Key::named("node-1")].map(|key| Bucket::of(&key).0), [45, 53]);
    }

    #[test]
    fn a_set_is_read_back_and_nonsense_in_it_is_passed_over() {
        for buckets in [Buckets::NONE, Buckets::ALL, Buckets(0x8000_0000_0000_0101)] {
            assert_eq!(Buckets::parse(&buckets.to_string()), buckets);
        }
        assert_eq!(Buckets::parse("03,64,-1,x,,999,63").to_string(), "03,63");
    }
}
