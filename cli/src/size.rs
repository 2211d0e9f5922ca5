//! Byte counts as people type and read them. K, M and G are powers of 1024, as in nccl-tests.

const UNITS: [(&str, usize); 4] = [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];

/// Reads `8`, `128K`, `1.5G` or `64 MiB`, in any case.
pub fn parse(text: &str) -> Result<usize, String> {
    let upper = text.trim().to_ascii_uppercase();
    let bare = upper.strip_suffix("IB").or(upper.strip_suffix('B')).unwrap_or(&upper);
    let (number, unit) =
        UNITS.iter().find_map(|&(name, unit)| Some((bare.strip_suffix(name)?, unit))).unwrap_or((bare, 1));
    match number.trim().parse::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok((number * unit as f64) as usize),
        _ => Err("expected a size in bytes, such as 8, 128K, 64M or 1.5G".into()),
    }
}

/// Writes a size exactly, in the largest unit that divides it.
pub fn exact(bytes: usize) -> String {
    let unit = UNITS.iter().find(|(_, unit)| bytes > 0 && bytes.is_multiple_of(*unit));
    unit.map_or(bytes.to_string(), |(name, unit)| format!("{}{name}", bytes / unit))
}

/// Writes a size to a tenth of its unit.
pub fn rounded(bytes: usize) -> String {
    let unit = UNITS.iter().find(|(_, unit)| bytes >= *unit);
    unit.map_or(format!("{bytes} B"), |(name, unit)| format!("{:.1} {name}iB", bytes as f64 / *unit as f64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_typed() {
        for text in ["64M", "64m", "64MB", " 64 MiB ", "65536k", "0.0625G", "67108864", "67108864B"] {
            assert_eq!(parse(text), Ok(64 << 20), "{text}");
        }
        for text in ["", "M", "-1", "nan", "inf", "1,5G", "12X", "1MM"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written_in_their_unit() {
        assert_eq!([0, 8, 1536, 1 << 20].map(exact), ["0", "8", "1536", "1M"]);
        assert_eq!([8, 1536].map(rounded), ["8 B", "1.5 KiB"]);
    }
}
