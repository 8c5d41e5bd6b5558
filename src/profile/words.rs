//! Numbers as findings and reports show them.

pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// In decimal units.
pub(super) fn bytes(bytes: f64) -> String {
    match bytes {
        9.995e8.. => format!("{:.1} GB", bytes / 1e9),
        9.95e6.. => format!("{:.0} MB", bytes / 1e6),
        0.995e5.. => format!("{:.1} MB", bytes / 1e6),
        999.5.. => format!("{:.0} kB", bytes / 1e3),
        _ => format!("{bytes:.0} B"),
    }
}

/// To three digits.
pub(super) fn time(seconds: f64) -> String {
    let (number, unit) = match seconds {
        0.9995.. => (seconds, "s"),
        0.9995e-3.. => (seconds * 1e3, "ms"),
        0.005e-6.. => (seconds * 1e6, "µs"),
        _ => return "0".to_owned(),
    };
    let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
    format!("{number:.decimals$} {unit}")
}

/// A mean of whole numbers.
pub(super) fn count(mean: f64) -> String {
    let text = format!("{mean:.1}");
    text.strip_suffix(".0").unwrap_or(&text).to_owned()
}

/// As in "every 4th step".
pub(super) fn ordinal(number: u64) -> String {
    let ending = match (number % 100, number % 10) {
        (11..=13, _) | (_, 0 | 4..) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        (_, 3) => "rd",
    };
    format!("{number}{ending}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_rounds_up_takes_the_next_unit() {
        let sizes = [16.0, 999.6, 99_400.0, 530_000.0, 9.96e6, 536_875_008.0, 999.7e6];
        assert_eq!(
            sizes.map(bytes),
            ["16 B", "1 kB", "99 kB", "0.5 MB", "10 MB", "537 MB", "1.0 GB"]
        );
        let times = [0.0, 1.234e-6, 0.9996e-3, 0.099_96, 0.77, 7.11, 1234.0];
        assert_eq!(
            times.map(time),
            ["0", "1.23 µs", "1.00 ms", "100 ms", "770 ms", "7.11 s", "1234 s"]
        );
        assert_eq!(
            [2, 4, 11, 21, 103, 1000].map(ordinal).join(" "),
            "2nd 4th 11th 21st 103rd 1000th"
        );
    }
}
