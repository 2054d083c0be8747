//! The figures of all runs, as tables.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Table {
    /// In the order in which they were first measured.
    rows: Vec<&'static str>,
    /// By row and column, the value of each run.
    cells: BTreeMap<(&'static str, usize), Vec<f64>>,
}

impl Table {
    pub fn add(&mut self, row: &'static str, column: usize, value: f64) {
        if !self.rows.contains(&row) {
            self.rows.push(row);
        }
        self.cells.entry((row, column)).or_default().push(value);
    }

    /// Prints the figures, and then the first column's as a ratio to each other's in the same run.
    pub fn print(&self, heading: &str, titles: &[String]) {
        let runs = |row, column| self.cells.get(&(row, column)).map_or(&[][..], Vec::as_slice);
        self.print_as(heading, titles, |row, column| runs(row, column).to_vec());
        if let [first, others @ ..] = titles
            && !others.is_empty()
        {
            self.print_as(&format!("{first} as a ratio to"), others, |row, column| {
                let ratios = runs(row, 0).iter().zip(runs(row, column + 1)).map(|(ours, theirs)| ours / theirs);
                ratios.filter(|ratio| ratio.is_finite()).collect()
            });
        }
    }

    fn print_as(&self, heading: &str, titles: &[String], values: impl Fn(&'static str, usize) -> Vec<f64>) {
        println!("\n| {heading} | {} |\n|{}", titles.join(" | "), "---|".repeat(titles.len() + 1));
        for row in &self.rows {
            println!(
                "| {row} | {} |",
                Vec::from_iter((0..titles.len()).map(|column| summary(values(row, column)))).join(" | ")
            );
        }
    }
}

/// The median, and the range.
fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let (Some(&least), Some(&most)) = (values.first(), values.last()) else { return String::new() };
    let median = (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0;
    let digits = if median.abs() < 10.0 { 2 } else { usize::from(median < 100.0) };
    let [median, least, most] = [median, least, most].map(|value| format!("{value:.digits$}"));
    if least == most { median } else { format!("{median} ({least}–{most})") }
}
