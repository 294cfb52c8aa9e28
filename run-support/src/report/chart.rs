//! Line charts as inline SVG.

use std::fmt::{self, Display};

use super::escape;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 260.0;
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 22.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// A series with no more points than this shows each as a dot.
const DOTTED_MAX: usize = 40;

pub struct Series {
    pub name: &'static str,
    /// A class of the style sheet.
    pub colour: &'static str,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub title: String,
    pub x_label: &'static str,
    pub y_from_zero: bool,
    pub series: Vec<Series>,
    /// Vertical lines, with their captions.
    pub marks: Vec<(f64, String)>,
}

/// A range that starts and ends on a round tick.
struct Axis {
    first: f64,
    step: f64,
    intervals: usize,
}

impl Axis {
    fn covering(values: impl Iterator<Item = f64> + Clone) -> Self {
        let values = values.filter(|value| value.is_finite());
        let low = values.clone().reduce(f64::min).unwrap_or(0.0);
        let high = values.reduce(f64::max).unwrap_or(0.0);
        let span = if high - low > 1e-9 * high.abs() {
            high - low
        } else {
            high.abs().max(1.0) / 10.0
        };
        let rough = (span / 5.0).clamp(1e-30, 1e300);
        let power = 10f64.powf(rough.log10().floor());
        let step = power
            * [1.0, 2.0, 5.0]
                .into_iter()
                .find(|m| m * power >= rough)
                .unwrap_or(10.0);
        let first = (low / step).floor() * step;
        Self {
            first,
            step,
            intervals: (((high - first) / step - 1e-6).ceil() as usize).clamp(1, 10),
        }
    }

    /// Where `value` lies between the coordinates `from` and `to`.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * (value - self.first) / (self.step * self.intervals as f64)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let label = move |value: f64| match decimals > 5 || self.step >= 1e6 {
            true => format!("{value:.1e}"),
            false => format!("{value:.decimals$}"),
        };
        let values = (0..=self.intervals).map(|tick| self.first + self.step * tick as f64);
        values.map(move |value| (value, label(value)))
    }
}

impl Display for Chart {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let series = self
            .series
            .iter()
            .filter(|series| !series.points.is_empty());
        let points = series.clone().flat_map(|series| &series.points);
        if points.clone().next().is_none() {
            return Ok(());
        }
        let x_axis = Axis::covering(points.clone().map(|point| point.0).chain([0.0]));
        let y_axis = Axis::covering(
            points
                .map(|point| point.1)
                .chain(self.y_from_zero.then_some(0.0)),
        );
        let x = |value| x_axis.place(value, LEFT, RIGHT);
        let y = |value| y_axis.place(value, BOTTOM, TOP);

        let title = escape(&self.title);
        write!(out, "<figure><h2>{title}</h2><p class=legend>")?;
        for Series { name, colour, .. } in series.clone() {
            write!(out, "<span><i class={colour}></i>{name}</span>")?;
        }
        write!(
            out,
            "</p><svg viewBox='0 0 {WIDTH} {HEIGHT}' role=img aria-label='{title}'>"
        )?;
        for (value, label) in y_axis.ticks() {
            write!(
                out,
                "<path class=grid d='M{LEFT} {:.1}H{RIGHT}'/>",
                y(value)
            )?;
            text(out, LEFT - 6.0, y(value) + 4.0, "end", &label)?;
        }
        for (value, label) in x_axis.ticks() {
            text(out, x(value), BOTTOM + 16.0, "middle", &label)?;
        }
        text(
            out,
            (LEFT + RIGHT) / 2.0,
            HEIGHT - 6.0,
            "middle",
            self.x_label,
        )?;
        for (value, caption) in &self.marks {
            write!(
                out,
                "<path class=mark d='M{:.1} {TOP}V{BOTTOM}'/>",
                x(*value)
            )?;
            text(out, x(*value), TOP - 6.0, "middle", caption)?;
        }
        for Series { colour, points, .. } in series {
            let placed = points.iter().map(|point| (x(point.0), y(point.1)));
            write!(out, "<polyline class={colour} points='")?;
            placed
                .clone()
                .try_for_each(|(x, y)| write!(out, "{x:.1},{y:.1} "))?;
            write!(out, "'/>")?;
            for (x, y) in placed.filter(|_| points.len() <= DOTTED_MAX) {
                write!(
                    out,
                    "<circle class={colour} cx='{x:.1}' cy='{y:.1}' r='3'/>"
                )?;
            }
        }
        writeln!(out, "</svg></figure>")
    }
}

fn text(out: &mut fmt::Formatter, x: f64, y: f64, anchor: &str, text: &str) -> fmt::Result {
    write!(
        out,
        "<text x='{x:.1}' y='{y:.1}' text-anchor={anchor}>{text}</text>"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_have_round_ticks_that_cover_the_values() {
        let labels = |values: &[f64]| {
            let axis = Axis::covering(values.iter().copied());
            axis.ticks()
                .map(|(_, label)| label)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(labels(&[0.0, 1407.0]), "0 500 1000 1500");
        assert_eq!(labels(&[0.83, 0.912]), "0.82 0.84 0.86 0.88 0.90 0.92");
        assert_eq!(labels(&[0.0, f64::NAN]), "0.00 0.02");
    }
}
