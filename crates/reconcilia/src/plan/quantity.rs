//! Quantities of storage, such as `10Gi`.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// How many bytes a quantity stands for, so that two can be compared. It is `None` for text that is no quantity.
pub fn quantity_in_bytes(quantity: &Quantity) -> Option<u128> {
    bytes(&quantity.0)
}

/// The number of bytes, or `None` for what is no quantity.
pub(super) fn bytes(quantity: &str) -> Option<u128> {
    const PREFIXES: [(&str, &str); 6] = [("k", "Ki"), ("M", "Mi"), ("G", "Gi"), ("T", "Ti"), ("P", "Pi"), ("E", "Ei")];
    let units = PREFIXES
        .into_iter()
        .zip(1..)
        .flat_map(|((decimal, binary), power)| [(decimal, 1000_f64.powi(power)), (binary, 1024_f64.powi(power))]);
    let mut units = units.chain([("m", 1e-3), ("u", 1e-6), ("n", 1e-9), ("", 1.0)]);
    let (number, unit) = units.find_map(|(suffix, unit)| Some((quantity.strip_suffix(suffix)?, unit)))?;
    let size = number.parse::<f64>().ok()? * unit;
    (size.is_finite() && size >= 0.0).then(|| size.round() as u128)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_gives_its_bytes() {
        for (size, spellings) in [
            (1 << 30, &["1Gi", "1024Mi", "1073741824", "+1.0Gi", "1073741824000m"][..]),
            (1_100_000_000, &["1.1G", "1100M", "11e8", "1.1E9"]),
            (1_181_116_006, &["1.1Gi", "1181116006400m"]),
        ] {
            spellings.iter().for_each(|spelling| assert_eq!(bytes(spelling), Some(size), "{spelling}"));
        }
        for text in ["", "Gi", "1gi", "1 Gi", "-1", "inf", "NaN", "1e999"] {
            assert_eq!(bytes(text), None, "{text}");
        }
    }
}
