//! Medians, spreads and verdicts.

use std::fmt::{self, Display, Formatter};

pub(crate) const MIB: f64 = 1024.0 * 1024.0;

/// The minimum, median and maximum of one figure's measurements.
#[derive(Clone, Copy)]
pub(crate) struct Spread {
    pub(crate) least: f64,
    pub(crate) median: f64,
    pub(crate) most: f64,
}

impl Spread {
    pub(crate) fn of(figures: impl IntoIterator<Item = f64>) -> Self {
        let mut figures: Vec<_> = figures.into_iter().collect();
        figures.sort_by(f64::total_cmp);
        Self { least: figures[0], median: figures[figures.len() / 2], most: figures[figures.len() - 1] }
    }
}

impl From<f64> for Spread {
    fn from(figure: f64) -> Self {
        Self::of([figure])
    }
}

impl Display for Spread {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { least, median, most } = self;
        let places = f.precision().unwrap_or(2);
        write!(f, "{median:.places$}")?;
        if least < most { write!(f, " ({least:.places$} to {most:.places$})") } else { Ok(()) }
    }
}

pub(crate) fn median(figures: Vec<f64>) -> f64 {
    Spread::of(figures).median
}

/// Prints a figure beside its target, and says whether its median meets it.
pub(crate) fn at_most(what: &str, figure: impl Into<Spread>, target: f64) -> bool {
    let figure = figure.into();
    verdict(format_args!("{what}: {figure}; target: at most {target}"), figure.median <= target)
}

pub(crate) fn at_least(what: &str, figure: Spread, target: f64) -> bool {
    verdict(format_args!("{what}: {figure}; target: at least {target}"), figure.median >= target)
}

fn verdict(line: fmt::Arguments, is_met: bool) -> bool {
    println!("{line}{}", if is_met { "" } else { " MISSED" });
    is_met
}
