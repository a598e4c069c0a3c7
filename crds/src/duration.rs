//! Durations as Go, and therefore Kubernetes, writes them.

use std::time::Duration;

/// What [`parse`] accepts, for the API server.
#[cfg(feature = "kube")]
pub(crate) const PATTERN: &str = "^[+]?(([0-9]+[.]?[0-9]*|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+$";
pub(crate) const MAX_CHARS: usize = 32;

/// Reads `500ms`, `1.5s` or `1h30m`. Negative durations are not read.
pub(crate) fn parse(text: &str) -> Option<Duration> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest.is_empty() || text.chars().count() > MAX_CHARS {
        return None;
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0u128;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let scale: u128 = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        nanos = nanos.checked_add(digits.checked_mul(scale)? / 10u128.pow(fraction.len() as u32))?;
        rest = tail;
    }
    Some(Duration::from_nanos(nanos.try_into().ok()?))
}

/// Writes a duration so that [`parse`] reads it back.
pub(crate) fn show(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let rest = duration - Duration::from_secs(seconds / 60 * 60);
    let part = |count: u64, unit| if count == 0 { String::new() } else { format!("{count}{unit}") };
    let rest = if rest.is_zero() && seconds > 0 { String::new() } else { format!("{rest:?}") };
    format!("{}{}{rest}", part(seconds / 3600, 'h'), part(seconds / 60 % 60, 'm'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_and_show_as_in_go() {
        for (text, millis) in [("500ms", 500), ("1.5s", 1500), ("1h30m", 5_400_000), ("2m250ms", 120_250)] {
            assert_eq!(parse(text), Some(Duration::from_millis(millis)), "{text}");
            assert_eq!(show(Duration::from_millis(millis)), text);
        }
        assert_eq!(parse("+.5m"), parse("30000000µs"));
        for text in ["", "10", "s", "-1s", "1d", "1 s", "1.2.3s", "1s5", ".s", "99999999999999999999h"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
