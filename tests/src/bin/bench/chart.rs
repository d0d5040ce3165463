//! Draws the chart in `docs/performance.md`, into the file that `TOOLWAY_BENCH_CHART` names.

use std::{env, fs};

use crate::{figures::Spread, load::Round};

const BAR_WIDTH: f64 = 220.0;
const ROW_HEIGHT: usize = 30;

/// Draws a bar for each target's median, with a line from its minimum to its maximum.
fn panel(left: f64, title: &str, names: &[&str], figures: &[Spread]) -> String {
    let scale = BAR_WIDTH / figures.iter().map(|figure| figure.most).fold(0.0, f64::max);
    let row = |(place, (name, figure)): (usize, (&&str, &Spread))| {
        let [least, median, most] = [figure.least, figure.median, figure.most].map(|it| it * scale);
        let top = 40 + place * ROW_HEIGHT;
        let colour = if *name == "Toolway" { "#0969da" } else { "#afb8c1" };
        format!(
            "<g transform='translate({left} {top})'><text x='-8' y='15' text-anchor='end'>{name}</text>\
             <rect width='{median:.1}' height='20' fill='{colour}'/><path d='M{least:.1} 10H{most:.1}' stroke='#1f2328'/>\
             <text x='{:.1}' y='15'>{:.0}</text></g>\n",
            most + 6.0,
            figure.median
        )
    };
    let rows: String = names.iter().zip(figures).enumerate().map(row).collect();
    format!("<text x='{left}' y='26' font-weight='bold'>{title}</text>\n{rows}")
}

pub(crate) fn draw(names: &[&str], rounds: &[Vec<Round>]) {
    let Some(path) = env::var_os("TOOLWAY_BENCH_CHART") else { return };
    let of =
        |figure: fn(&Round) -> f64| rounds.iter().map(|own| Spread::of(own.iter().map(figure))).collect::<Vec<_>>();
    let svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='780' height='{}' font-family='sans-serif' font-size='13' \
         fill='#1f2328'>\n<rect width='100%' height='100%' fill='white'/>\n{}{}</svg>\n",
        46 + names.len() * ROW_HEIGHT,
        panel(100.0, "Calls a second", names, &of(|round| round.per_second)),
        panel(480.0, "Calls for a second of the gateway's CPU", names, &of(|round| 1e6 / round.cpu_us)),
    );
    fs::write(&path, svg).unwrap();
    println!("The chart is in {}", path.display());
}
