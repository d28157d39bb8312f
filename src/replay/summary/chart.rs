//! Axes and marks as inline SVG. Colours come from the page's style sheet, by class.

use super::format;

const HEIGHT: f64 = 230.0;
const LEFT: f64 = 58.0;
const RIGHT: f64 = 22.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = 26.0;

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
    Plain,
}

impl Unit {
    /// The size and name of the multiple that suits a value.
    fn multiple(self, value: f64) -> (f64, &'static str) {
        match self {
            Self::Seconds => format::time_unit(value),
            Self::Bytes => {
                let power = (value.max(1.0).log2() / 10.0).min(4.0) as usize;
                (1024f64.powi(power as i32), ["B", "KiB", "MiB", "GiB", "TiB"][power])
            }
            Self::Plain => (1.0, ""),
        }
    }
}

pub struct Axis {
    low: f64,
    high: f64,
    pub logarithmic: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From zero to exactly `most`.
    pub fn spanning(most: f64, unit: Unit, ticks: u32) -> Self {
        Self::stepped(most, unit, ticks, |most, _| most)
    }

    /// From zero to the first tick that is not below `most`.
    pub fn linear(most: f64, unit: Unit) -> Self {
        Self::stepped(most, unit, 5, |most, step| (most / step).ceil() * step)
    }

    /// Logarithmic when `typical` times would otherwise be squeezed against zero.
    pub fn for_times(least: f64, typical: f64, most: f64) -> Self {
        let least = least.max(1e-6);
        if most < 20.0 * typical.max(least) {
            return Self::linear(most, Unit::Seconds);
        }
        let (low, high) = (least.log10().floor() as i32, most.log10().ceil() as i32);
        let tick = |power| {
            let seconds = 10f64.powi(power);
            (seconds, label(seconds, format::time_unit(seconds.min(1.0))))
        };
        let ticks = (low..=high).map(tick).collect();
        Self { low: 10f64.powi(low), high: 10f64.powi(high), logarithmic: true, ticks }
    }

    fn stepped(most: f64, unit: Unit, ticks: u32, end: impl Fn(f64, f64) -> f64) -> Self {
        let most = if most > 0.0 { most } else { 1.0 };
        let multiple = unit.multiple(most);
        let rough = most / multiple.0 / f64::from(ticks);
        let decade = 10f64.powf(rough.log10().floor());
        let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * decade >= rough).unwrap_or(10.0);
        let step = factor * decade * multiple.0;
        let high = end(most, step);
        let values = (0..).map(|index| f64::from(index) * step).take_while(|&value| value <= high * 1.0001);
        Self {
            low: 0.0,
            high,
            logarithmic: false,
            ticks: values.map(|at| (at, label(at, multiple))).collect(),
        }
    }

    /// Keeps only the ticks at whole numbers.
    pub fn whole(mut self) -> Self {
        self.ticks.retain(|(_, label)| !label.contains('.'));
        self
    }

    /// Where a value lies, from 0 to 1.
    pub fn position(&self, value: f64) -> f64 {
        let value = value.clamp(self.low, self.high);
        if self.logarithmic {
            (value / self.low).ln() / (self.high / self.low).ln()
        } else {
            value / self.high
        }
    }

    /// The inverse of [`Self::position`].
    pub fn value(&self, position: f64) -> f64 {
        if self.logarithmic { self.low * (self.high / self.low).powf(position) } else { position * self.high }
    }
}

fn label(value: f64, (size, unit): (f64, &str)) -> String {
    let figure = format::figure(value / size);
    let figure =
        if figure.contains('.') { figure.trim_end_matches('0').trim_end_matches('.') } else { &figure };
    if value == 0.0 || unit.is_empty() { figure.to_owned() } else { format!("{figure} {unit}") }
}

/// Text is not escaped, so it must not come from a file or a server.
pub struct Chart {
    width: f64,
    x: Axis,
    y: Axis,
    marks: String,
}

impl Chart {
    pub fn new(width: f64, x: Axis, y: Axis) -> Self {
        Self { width, x, y, marks: String::new() }
    }

    /// Dots, which are the measurements, joined by a line except across a long gap, where nothing was measured.
    pub fn dots(&mut self, class: &str, points: &[(f64, f64)]) {
        let mut gaps: Vec<_> = points.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
        gaps.sort_by(f64::total_cmp);
        let long_gap = gaps.get(gaps.len() / 4).map_or(0.0, |usual| 3.5 * usual);
        for stretch in points.chunk_by(|left, right| right.0 - left.0 < long_gap) {
            self.line(class, stretch);
        }
        for &(x, y) in points {
            let (x, y) = self.pixel(x, y);
            self.marks += &format!(r#"<circle class="{class}" cx="{x:.1}" cy="{y:.1}" r="2.4"/>"#);
        }
    }

    pub fn line(&mut self, class: &str, points: &[(f64, f64)]) {
        self.marks += &format!(r#"<polyline class="{class}" points="{}"/>"#, self.path(points));
    }

    /// A line with the area under it shaded.
    pub fn area(&mut self, class: &str, points: &[(f64, f64)]) {
        let (Some(first), Some(last)) = (points.first(), points.last()) else { return };
        let outline = self.path(&[&[(first.0, 0.0)], points, &[(last.0, 0.0)]].concat());
        self.marks += &format!(r#"<polygon class="{class}" points="{outline}"/>"#);
        self.line(class, points);
    }

    pub fn bar(&mut self, class: &str, from: f64, to: f64, value: f64) {
        let ((left, top), (right, floor)) = (self.pixel(from, value), self.pixel(to, 0.0));
        // One slow request in a million must still show.
        let (width, height) = (right - left - 1.0, (floor - top).max(1.5));
        self.marks += &format!(
            r#"<rect class="{class}" x="{left:.1}" y="{:.1}" width="{width:.1}" height="{height:.1}"/>"#,
            floor - height
        );
    }

    pub fn rule(&mut self, class: &str, x: f64) {
        self.line(&format!("{class} rule"), &[(x, 0.0), (x, self.y.high)]);
    }

    /// Shows `text` while the pointer is between two values of x.
    pub fn tip(&mut self, from: f64, to: f64, text: &str) {
        let ((left, top), (right, floor)) = (self.pixel(from, self.y.high), self.pixel(to, 0.0));
        self.marks += &format!(
            r#"<rect class="tip" x="{left:.1}" y="{top}" width="{:.1}" height="{}"><title>{text}</title></rect>"#,
            right - left,
            floor - top
        );
    }

    pub fn svg(&self, title: &str) -> String {
        let mut axes = String::new();
        for (value, label) in &self.y.ticks {
            let (right, y) = self.pixel(self.x.high, *value);
            axes += &format!(
                r#"<path class="grid" d="M{LEFT} {y:.1}H{right}"/><text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
                LEFT - 8.0,
                y + 4.0
            );
        }
        for (value, label) in &self.x.ticks {
            let (x, floor) = self.pixel(*value, 0.0);
            axes += &format!(
                r#"<path class="grid" d="M{x:.1} {floor}v5"/><text x="{x:.1}" y="{}" text-anchor="middle">{label}</text>"#,
                floor + 19.0
            );
        }
        let Self { width, marks, .. } = self;
        format!(r#"<svg viewBox="0 0 {width} {HEIGHT}" role="img" aria-label="{title}">{axes}{marks}</svg>"#)
    }

    fn pixel(&self, x: f64, y: f64) -> (f64, f64) {
        let (across, up) = (self.width - LEFT - RIGHT, HEIGHT - TOP - BOTTOM);
        (LEFT + self.x.position(x) * across, TOP + (1.0 - self.y.position(y)) * up)
    }

    fn path(&self, points: &[(f64, f64)]) -> String {
        let pixels = points.iter().map(|&(x, y)| self.pixel(x, y));
        pixels.map(|(x, y)| format!("{x:.1},{y:.1} ")).collect()
    }
}
