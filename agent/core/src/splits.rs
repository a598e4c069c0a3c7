//! Checks on the row counts that a caller passes.

use crate::{Error, Result};

/// Checks that `counts` has one entry for each of `size` ranks, and returns their sum.
pub fn total(name: &str, counts: &[usize], size: usize) -> Result<usize> {
    if counts.len() != size {
        let entries = counts.len();
        return Err(Error::invalid(format!(
            "{name} has {entries} entries, but the communicator has {size} ranks"
        )));
    }
    counts
        .iter()
        .try_fold(0usize, |sum, &count| sum.checked_add(count))
        .ok_or_else(|| Error::invalid(format!("the sum of {name} does not fit in 64 bits")))
}

/// Checks that `splits` shares out exactly `rows`.
pub fn check(splits: &[usize], rows: usize, size: usize) -> Result<()> {
    match total("splits", splits, size)? {
        sum if sum == rows => Ok(()),
        sum => Err(Error::invalid(format!("splits sum to {sum}, but the input has {rows} rows"))),
    }
}

/// Each rank's share where no splits are given.
pub fn equal(rows: usize, size: usize) -> Result<usize> {
    if rows.is_multiple_of(size) {
        Ok(rows / size)
    } else {
        Err(Error::invalid(format!("{rows} rows do not divide equally among {size} ranks; pass splits")))
    }
}
