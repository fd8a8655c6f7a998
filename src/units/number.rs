//! Splits what was typed into an exact number and its unit.

use super::ValueError;

/// An exact decimal number and the unit typed after it.
pub(super) struct Quantity<'a> {
    typed: &'a str,
    /// The number as typed, for messages.
    pub number: &'a str,
    /// Without spaces.
    pub unit: String,
    numerator: u128,
    denominator: u128,
}

impl<'a> Quantity<'a> {
    /// `examples` are forms that work, for messages.
    pub fn parse(typed: &'a str, examples: &str) -> Result<Self, ValueError> {
        let refuse = |complaint: String| Err(ValueError::new(typed, complaint));
        let text = typed.trim();
        if text.starts_with('-') {
            return refuse(format!("is negative; write a value such as {examples}"));
        }
        let text = text.strip_prefix('+').unwrap_or(text);
        let end = text.find(|c: char| !c.is_ascii_digit() && !"._,".contains(c)).unwrap_or(text.len());
        let (number, rest) = text.split_at(end);
        let unit: String = rest.split_whitespace().collect();
        if !number.contains(|c: char| c.is_ascii_digit()) {
            return refuse(format!("does not start with a number; write a value such as {examples}"));
        }
        if number.matches('.').count() > 1 || unit.contains(|c: char| c.is_ascii_digit()) {
            return refuse(format!("is not one number and one unit; write a value such as {examples}"));
        }
        if number.contains(',') {
            let (decimal, whole) = (number.replace(',', ".") + rest, number.replace(',', "") + rest);
            let forms = match decimal.matches('.').count() {
                1 => format!("{decimal:?} or {whole:?}"),
                _ => format!("a value such as {examples}"),
            };
            return refuse(format!("is ambiguous: a comma can mark decimals or thousands; write {forms}"));
        }
        let digits = number.replace('_', "");
        let (whole, decimals) = digits.split_once('.').unwrap_or((&digits, ""));
        let decimals = decimals.trim_end_matches('0');
        let denominator = u32::try_from(decimals.len()).ok().and_then(|places| 10u64.checked_pow(places));
        match (format!("0{whole}{decimals}").parse::<u64>(), denominator) {
            (Ok(numerator), Some(denominator)) => {
                Ok(Self { typed, number, unit, numerator: numerator.into(), denominator: denominator.into() })
            }
            _ => refuse(format!("has too many digits; write a value such as {examples}")),
        }
    }

    pub fn is_zero(&self) -> bool {
        self.numerator == 0
    }

    pub fn is_whole(&self, factor: u64) -> bool {
        (self.numerator * u128::from(factor)).is_multiple_of(self.denominator)
    }

    /// The number times `factor`, to the nearest whole. It fits a file offset and a TOML integer.
    pub fn times(&self, factor: u64) -> Result<u64, ValueError> {
        let product = (self.numerator * u128::from(factor) + self.denominator / 2) / self.denominator;
        match i64::try_from(product) {
            Ok(0) if !self.is_zero() => Err(self.refuse("is too small: it rounds to zero")),
            Ok(product) => Ok(product.unsigned_abs()),
            Err(_) => Err(self.refuse("is too large: the limit is 2^63 - 1 bytes, requests or nanoseconds")),
        }
    }

    pub fn refuse(&self, complaint: impl std::fmt::Display) -> ValueError {
        ValueError::new(self.typed, complaint)
    }
}
