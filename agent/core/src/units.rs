//! Byte counts and text, as users write and read them.

use std::fmt;

/// Shows a byte count as `512 B` or `1.5 GiB`.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let scale = 1024u64.pow(power);
        let digits = usize::from(!self.0.is_multiple_of(scale));
        f.pad(&format!("{:.digits$} {unit}", self.0 as f64 / scale as f64))
    }
}

/// Reads a Kubernetes quantity of bytes: `4096`, `4Ki`, `1.5Gi`, `500M`, `1e9`.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let bad = || format!("{:?} is not a size; write one such as 4096, 512Mi or 8Gi", clip(text, 64));
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let position = |units: [&str; 6]| units.iter().position(|unit| *unit == suffix).map(|i| i as u32 + 1);
    let scale = if suffix.is_empty() {
        Some(1)
    } else if let Some(power) = position(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some(1024u128.pow(power))
    } else if let Some(power) = position(["k", "M", "G", "T", "P", "E"]) {
        Some(1000u128.pow(power))
    } else {
        suffix.strip_prefix(['e', 'E']).and_then(|power| 10u128.checked_pow(power.parse().ok()?))
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| bad())?;
    let divisor = 10u128.checked_pow(fraction.len() as u32).ok_or_else(bad)?;
    digits
        .checked_mul(scale.ok_or_else(bad)?)
        .and_then(|bytes| i64::try_from(bytes.div_ceil(divisor)).ok())
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{:?} is too large; the limit is under 8Ei", clip(text, 64)))
}

/// The longest start of `text` that fits in `bytes`.
pub fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_as_kubernetes_reads_them() {
        let good = [
            ("0", 0),
            ("4Ki", 4096),
            ("1.5Gi", 3 << 29),
            ("500M", 500_000_000),
            ("1e3", 1000),
            (".5Ki", 512),
        ];
        for (text, bytes) in good {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "4KB", "4 Ki", "Ki", "1.2.3", "8Ei", "1e99", "５"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_show_in_the_nearest_unit() {
        assert_eq!(
            [0, 1023, 4096, 3 << 29].map(|n| Bytes(n).to_string()),
            ["0 B", "1023 B", "4 KiB", "1.5 GiB"]
        );
    }
}
