//! Drawing: an SVG picture, and axes with round numbers on them.

use iofair::text::markup;

/// The first job stands out, since it is usually the one to protect. The others take turns.
const FIRST_COLOUR: &str = "#d9480f";
const COLOURS: [&str; 9] =
    ["#3b6fb6", "#7fb0dd", "#2f8f83", "#93cfc0", "#7a68ae", "#b9aedb", "#8a6d3b", "#d8c58f", "#6b7785"];
pub const INK: &str = "#1f2933";
const FAINT: &str = "#dde2e7";

pub fn colour(job: usize) -> &'static str {
    job.checked_sub(1).map_or(FIRST_COLOUR, |other| COLOURS[other % COLOURS.len()])
}

/// It carries its own styles and background, so it also works as a file of its own.
#[derive(Default)]
pub struct Picture(String);

impl Picture {
    /// The `anchor` is `start`, `middle` or `end`.
    pub fn text(&mut self, (x, y): (f64, f64), anchor: &str, text: &str) {
        self.0 += &format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, markup(text));
    }

    pub fn heading(&mut self, (x, y): (f64, f64), anchor: &str, text: &str) {
        self.0 += r#"<g font-weight="bold">"#;
        self.text((x, y), anchor, text);
        self.0 += "</g>";
    }

    pub fn block(&mut self, (x, y): (f64, f64), (width, height): (f64, f64), fill: &str, tip: &str) {
        self.0 += &format!(
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{fill}"><title>{}</title></rect>"#,
            markup(tip)
        );
    }

    pub fn curve(&mut self, points: impl IntoIterator<Item = (f64, f64)>, stroke: &str) {
        self.polyline(points, &format!(r#"stroke="{stroke}" stroke-width="1.8" stroke-linejoin="round""#));
    }

    pub fn rule(&mut self, from: (f64, f64), to: (f64, f64)) {
        self.polyline([from, to], &format!(r#"stroke="{FAINT}""#));
    }

    fn polyline(&mut self, points: impl IntoIterator<Item = (f64, f64)>, style: &str) {
        let points: Vec<String> = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        self.0 += &format!(r#"<polyline points="{}" fill="none" {style}/>"#, points.join(" "));
    }

    pub fn finish(self, (width, height): (f64, f64), label: &str) -> String {
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" aria-label="{}" font-family="sans-serif" font-size="13" fill="{INK}"><rect width="100%" height="100%" fill="white"/>{}</svg>"#,
            markup(label),
            self.0
        )
    }
}

/// Maps values to places on the picture.
pub struct Axis {
    pub ticks: Vec<f64>,
    values: (f64, f64),
    pub places: (f64, f64),
    logarithmic: bool,
}

impl Axis {
    /// From zero to `most`, with about five ticks at multiples of 1, 2 or 5.
    pub fn linear(most: f64, places: (f64, f64)) -> Self {
        let most = if most > 0.0 { most } else { 1.0 };
        let power = 10f64.powf((most / 5.0).log10().floor());
        let step =
            power * [1.0, 2.0, 5.0].into_iter().find(|factor| most / (power * factor) <= 6.0).unwrap_or(10.0);
        let ticks = (0..=(most / step) as u32).map(|count| f64::from(count) * step).collect();
        Self { ticks, values: (0.0, most), places, logarithmic: false }
    }

    /// Over the whole powers of ten that cover two positive values.
    pub fn logarithmic(least: f64, most: f64, places: (f64, f64)) -> Self {
        let low = least.log10().floor();
        let high = most.log10().ceil().max(low + 1.0);
        let ticks = (low as i32..=high as i32).map(|power| 10f64.powi(power)).collect();
        Self { ticks, values: (low, high), places, logarithmic: true }
    }

    pub fn place(&self, value: f64) -> f64 {
        let value = if self.logarithmic { value.log10() } else { value };
        let part = (value - self.values.0) / (self.values.1 - self.values.0);
        self.places.0 + (self.places.1 - self.places.0) * part.clamp(0.0, 1.0)
    }
}
