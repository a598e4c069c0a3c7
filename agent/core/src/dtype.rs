//! Element types. Bytes move as they are, so a type is only a name and a size that ranks agree on.

use std::borrow::Cow;
use std::fmt;

use xxhash_rust::{const_xxh3, xxh3};

/// An element type, named as NumPy and torch name it: `float32`, `bfloat16`, `complex64`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DType {
    name: Cow<'static, str>,
    size: usize,
    id: u64,
}

impl DType {
    /// A type of `size` bytes whose name is known when compiling.
    pub const fn named(name: &'static str, size: usize) -> Self {
        let id = const_xxh3::xxh3_64_with_seed(name.as_bytes(), size as u64);
        Self { name: Cow::Borrowed(name), size, id }
    }

    /// A type of `size` bytes.
    pub fn new(name: String, size: usize) -> Self {
        let id = xxh3::xxh3_64_with_seed(name.as_bytes(), size as u64);
        Self { name: Cow::Owned(name), size, id }
    }

    /// The name that ranks compare.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Bytes in one element.
    pub fn size(&self) -> usize {
        self.size
    }

    /// A digest of name and size.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Bytes in an array of this shape, unless that overflows.
    pub fn bytes(&self, shape: &[usize]) -> Option<usize> {
        if shape.contains(&0) {
            return Some(0);
        }
        shape
            .iter()
            .try_fold(self.size, |bytes, &n| bytes.checked_mul(n))
            .filter(|&n| isize::try_from(n).is_ok())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(crate::units::clip(&self.name, 200))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_python_ranks_agree_on_a_type() {
        assert_eq!(DType::named("float32", 4), DType::new("float32".into(), 4));
        assert_ne!(DType::named("float32", 4).id(), DType::named("int32", 4).id());
    }

    #[test]
    fn sizes_never_wrap() {
        let dtype = DType::named("int64", 8);
        assert_eq!(dtype.bytes(&[1 << 31, 3]), Some(3 << 34));
        assert_eq!(dtype.bytes(&[1 << 60]), None);
        assert_eq!(dtype.bytes(&[usize::MAX, 0]), Some(0));
    }
}
