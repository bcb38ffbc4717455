//! A report as a table or as CSV.

use anyhow::Result;

use super::report::{Figures, GIB_HOUR, GapRow, Report};
use crate::{
    table::{Cell, table},
    terminal::sanitize,
};

/// The JSON has them all.
const MAX_GAPS_LISTED: usize = 10;

pub fn as_table(report: &Report) -> String {
    let heading = format!("GiB-hours from {} to {}\n\n", report.since, report.until);
    if report.rows.is_empty() {
        return heading + "No GPU memory is on record as booked.\n";
    }
    let cells = |name: &str, figures: &Figures| {
        let hours = |heading, byte_seconds: f64| {
            Cell::number(heading, format!("{:.2}", byte_seconds / GIB_HOUR))
        };
        let wasted_part = figures.wasted_byte_seconds / figures.booked_byte_seconds.max(1.0);
        let mut cells = vec![
            Cell::text(report.by.heading(), name),
            hours("BOOKED", figures.booked_byte_seconds),
            hours("USED", figures.used_byte_seconds),
            hours("BURST", figures.burst_byte_seconds),
        ];
        if report.total.parked_byte_seconds > 0.0 {
            cells.push(hours("PARKED", figures.parked_byte_seconds));
        }
        cells.extend([
            hours("WASTED", figures.wasted_byte_seconds),
            Cell::number("", format!("{:.0}%", 100.0 * wasted_part)),
        ]);
        if report.total.gpu_seconds > 0.0 {
            cells.push(Cell::number(
                "GPU-HOURS",
                format!("~{:.2}", figures.gpu_seconds / 3600.0),
            ));
        }
        cells.extend(
            figures
                .cost
                .map(|cost| Cell::number("COST", format!("{cost:.2}"))),
        );
        cells
    };
    let rows = report.rows.iter().map(|row| cells(&row.name, &row.figures));
    heading + &table(rows.chain([cells("(total)", &report.total)]))
}

/// Each row says whether the data is complete, since a file is read without the warnings beside it.
pub fn as_csv(report: &Report) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([
        &report.by.heading().to_lowercase(),
        "since",
        "until",
        "booked_gib_hours",
        "used_gib_hours",
        "burst_gib_hours",
        "wasted_gib_hours",
        "cost",
        "complete",
        "parked_gib_hours",
        "estimated_gpu_hours",
    ])?;
    for row in &report.rows {
        let hours = |byte_seconds: f64| format!("{:.4}", byte_seconds / GIB_HOUR);
        let figures = &row.figures;
        writer.write_record([
            as_text(&row.name),
            report.since.clone(),
            report.until.clone(),
            hours(figures.booked_byte_seconds),
            hours(figures.used_byte_seconds),
            hours(figures.burst_byte_seconds),
            hours(figures.wasted_byte_seconds),
            figures
                .cost
                .map(|cost| format!("{cost:.4}"))
                .unwrap_or_default(),
            report.gaps.is_empty().to_string(),
            hours(figures.parked_byte_seconds),
            format!("{:.4}", figures.gpu_seconds / 3600.0),
        ])?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Keeps a spreadsheet from taking a name for a formula.
fn as_text(name: &str) -> String {
    let name = sanitize(name);
    if name.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{name}")
    } else {
        name
    }
}

/// Empty if there is no gap.
pub fn describe_gaps(gaps: &[GapRow]) -> String {
    if gaps.is_empty() {
        return String::new();
    }
    let mut text = String::from("Warning: the data has gaps, so these figures may be too low.\n");
    for GapRow { node, since, until } in gaps.iter().take(MAX_GAPS_LISTED) {
        let what = match node {
            Some(node) => format!(
                "node {} had pods with shares, but its agent gave no figures",
                sanitize(node)
            ),
            None => "Prometheus has nothing from Tranche's operator".into(),
        };
        text += &format!("  From {since} to {until}, {what}.\n");
    }
    if gaps.len() > MAX_GAPS_LISTED {
        text += &format!("  -o json lists {} more.\n", gaps.len() - MAX_GAPS_LISTED);
    }
    text
}
