//! The sums that may stand in a number's place.

const MAX_NESTING: usize = 32;

/// Works out `+ - * / % ^` and brackets. `scale` gives the worth of a number's unit.
pub fn evaluate(text: &str, scale: &mut dyn FnMut(&str) -> Result<f64, String>) -> Result<f64, String> {
    let text = text.to_lowercase();
    let mut calculator = Calculator { rest: &text, scale };
    let value = calculator.expression(0, 0)?;
    match calculator.rest.trim() {
        "" if value.is_finite() => Ok(value),
        "" => Err("it is past every limit, or divides by zero".to_owned()),
        _ => Err("this is not a number; write one such as 16, 4k or 1.5g, with no separators".to_owned()),
    }
}

struct Calculator<'a> {
    rest: &'a str,
    scale: &'a mut dyn FnMut(&str) -> Result<f64, String>,
}

impl<'a> Calculator<'a> {
    fn eat(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let text = self.rest.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
        self.rest = rest;
        taken
    }

    /// Takes operators that bind at least as tightly as `tightness`.
    fn expression(&mut self, tightness: u8, nesting: usize) -> Result<f64, String> {
        const OPERATORS: [(&str, u8); 6] = [("+", 0), ("-", 0), ("*", 1), ("/", 1), ("%", 1), ("^", 2)];
        let mut value = self.operand(nesting)?;
        while let Some((symbol, own)) =
            OPERATORS.into_iter().find(|(symbol, own)| *own >= tightness && self.eat(symbol))
        {
            let right = self.expression(own + 1, nesting)?;
            value = match symbol {
                "+" => value + right,
                "-" => value - right,
                "*" => value * right,
                "/" => value / right,
                "%" => value % right,
                _ => value.powf(right),
            };
        }
        Ok(value)
    }

    fn operand(&mut self, nesting: usize) -> Result<f64, String> {
        let sign = if !self.eat("+") && self.eat("-") { -1.0 } else { 1.0 };
        let number = if nesting < MAX_NESTING && self.eat("(") {
            let inner = self.expression(0, nesting + 1)?;
            return self.eat(")").then_some(sign * inner).ok_or_else(|| "the ( has no )".to_owned());
        } else if self.eat("$") {
            Some(machine_figure(self.take_while(|c| c.is_ascii_alphabetic() || c == '_'))?)
        } else if self.eat("0x") {
            u64::from_str_radix(self.take_while(|c| c.is_ascii_hexdigit()), 16)
                .ok()
                .map(|number| number as f64)
        } else {
            self.take_while(|c| c.is_ascii_digit() || c == '.').parse().ok()
        };
        let number = number.ok_or("a number is missing")?;
        let unit = self.take_while(char::is_alphabetic);
        self.eat("/s");
        Ok(sign * number * (self.scale)(unit)?)
    }
}

fn machine_figure(name: &str) -> Result<f64, String> {
    match name {
        "pagesize" => Ok(rustix::param::page_size() as f64),
        "ncpus" => Ok(std::thread::available_parallelism().map_or(1, usize::from) as f64),
        "mb_memory" => {
            let memory = rustix::system::sysinfo();
            Ok(((memory.totalram as u128 * u128::from(memory.mem_unit)) >> 20) as f64)
        }
        _ => Err("use $pagesize, $ncpus or $mb_memory, or ${NAME} for an environment variable".to_owned()),
    }
}
