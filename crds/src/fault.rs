//! What is wrong with a manifest, field by field.

use std::fmt;

use crossdock_core::units::clip;

/// One wrong field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// A path such as `spec.memory.debug[1]`.
    pub field: String,
    pub cause: String,
}

/// The faults of one document, in the order in which they were found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults(pub Vec<Fault>);

impl Faults {
    /// Keeps a message short enough to read, and to fit in a status.
    const MOST: usize = 10;

    pub fn one(field: &str, cause: impl Into<String>) -> Self {
        Self(vec![Fault { field: field.into(), cause: cause.into() }])
    }

    pub(crate) fn add(&mut self, field: &str, cause: impl Into<String>) {
        if !self.is_full() {
            self.0.push(Fault { field: field.into(), cause: cause.into() });
        }
    }

    /// Records `result`'s error, and passes its value on.
    pub(crate) fn note<T>(&mut self, field: &str, result: Result<T, String>) -> Option<T> {
        result.map_err(|cause| self.add(field, cause)).ok()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.len() >= Self::MOST
    }

    pub(crate) fn into_result(self) -> Result<(), Self> {
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, Fault { field, cause }) in self.0.iter().enumerate() {
            write!(f, "{}{field}: {cause}", if i == 0 { "" } else { "\n  " })?;
        }
        Ok(())
    }
}

impl std::error::Error for Faults {}

/// A user's text, short and with control characters escaped, so that it is safe in a message.
pub(crate) fn quoted(text: &str) -> String {
    let start = clip(text, 80);
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}
