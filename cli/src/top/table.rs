//! Renders a view as tables with bars.

use console::{style, truncate_str};
use tranche_core::Bytes;

use super::view::{
    AdviceRow, CardRow, Extent, Figures, JobDetails, PendingRow, PoolRow, QuotaKind, QuotaRow, View,
};
use crate::{
    model::advice,
    table::{Cell, table},
    terminal::{format_bytes, sanitize},
};

const BAR_WIDTH: u64 = 20;
/// `GPU-` and the UUID's first group of digits.
const UUID_CHARS: usize = 12;
/// The most rows of finished pods, and of advice. The JSON has them all.
const MAX_EXTRA_ROWS: usize = 10;

/// The columns that are shown only if some row has something in them.
#[allow(clippy::struct_excessive_bools, reason = "each is a column")]
struct Columns {
    card_bursts: bool,
    utilization: bool,
    pool_bursts: bool,
    gpu_time: bool,
    compute: bool,
}

impl Columns {
    fn of(View { cards, pools, .. }: &View) -> Self {
        Self {
            card_bursts: cards.iter().any(|card| card.figures.elastic.is_some()),
            utilization: cards.iter().any(|card| card.utilization_percent.is_some()),
            pool_bursts: pools.iter().any(|pool| pool.share_bytes.is_some()),
            gpu_time: pools.iter().any(|pool| pool.gpu_time_percent.is_some()),
            compute: pools.iter().any(|pool| pool.compute.is_some()),
        }
    }
}

pub fn render(view: &View) -> String {
    let extent = view.extent;
    let mut notes: String = view
        .notes
        .iter()
        .map(|note| sanitize(note) + "\n")
        .collect();
    if view.cards.is_empty() && notes.is_empty() {
        notes = "No card is shared. Run `tranche doctor` to find out why.\n".into();
    }
    if let Some(size) = view.largest_share_bytes {
        notes.insert_str(0, &(advice::describe_largest_share(Bytes(size)) + "\n"));
    }
    let columns = Columns::of(view);
    let mut sections = vec![
        table(view.cards.iter().map(|card| card_cells(card, &columns))),
        table(
            view.pools
                .iter()
                .map(|pool| pool_cells(pool, extent, &columns)),
        ),
        table(view.pending.iter().map(|pod| pending_cells(pod, extent))),
        first_rows(&view.finished, |pool| finished_cells(pool, extent)),
        table(view.quotas.iter().map(|quota| quota_cells(quota, extent))),
        first_rows(&view.advice, |advice| advice_cells(advice, extent)),
        notes,
    ];
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

/// Cuts text to fit a screen, and adds the escape codes that draw it over what is there.
pub fn redraw_screen(text: &str, (height, width): (u16, u16)) -> String {
    const CURSOR_HOME: &str = "\x1b[H";
    const CLEAR_REST_OF_LINE: &str = "\x1b[K";
    const CLEAR_REST_OF_SCREEN: &str = "\x1b[J";

    // The last line and column stay empty, so that the terminal neither scrolls nor wraps.
    let max_lines = usize::from(height).max(3) - 1;
    let max_width = usize::from(width).max(2) - 1;
    let mut lines: Vec<String> = text.lines().map(String::from).collect();
    if lines.len() > max_lines {
        let hidden = lines.split_off(max_lines - 1).len();
        lines.push(format!("and {hidden} more lines"));
    }
    let lines: String = lines
        .iter()
        .map(|line| {
            format!(
                "{}{CLEAR_REST_OF_LINE}\n",
                truncate_str(line, max_width, "…")
            )
        })
        .collect();
    format!("{CURSOR_HOME}{lines}{CLEAR_REST_OF_SCREEN}")
}

fn card_cells(card: &CardRow, columns: &Columns) -> Vec<Cell> {
    let booked = Some(card.booked_bytes);
    let mut cells = location_cells(card.node.as_deref(), &card.uuid);
    cells.push(Cell::text(
        "MODEL",
        card.model.trim_start_matches("NVIDIA "),
    ));
    cells.extend(figure_cells(&card.figures, booked));
    cells.push(Cell::bytes("BOOKED", booked));
    if columns.card_bursts {
        cells.extend(elastic_cells(&card.figures));
    }
    if columns.utilization {
        cells.push(percent_cell("BUSY", "", card.utilization_percent));
    }
    cells.push(card.problem.as_deref().map_or(Cell::empty(), Cell::problem));
    cells
}

fn first_rows<R>(rows: &[R], cells: impl Fn(&R) -> Vec<Cell>) -> String {
    let text = table(rows.iter().take(MAX_EXTRA_ROWS).map(cells));
    match rows.len().saturating_sub(MAX_EXTRA_ROWS) {
        0 => text,
        hidden => format!("{text}and {hidden} more, which -o json shows\n"),
    }
}

fn pool_name(pool: &PoolRow) -> String {
    if pool.pod_has_other_pools {
        format!("{}/{}", pool.name, pool.containers.join(","))
    } else {
        pool.name.clone()
    }
}

fn finished_cells(pool: &PoolRow, extent: Extent) -> Vec<Cell> {
    let namespace = pool.namespace.as_deref().unwrap_or_default();
    let mut cells = name_cells(extent, namespace, Cell::text("FINISHED", &pool_name(pool)));
    let [_bar, _used, rest @ ..] = figure_cells(&pool.figures, None);
    cells.extend(rest);
    cells
}

fn advice_cells(advice: &AdviceRow, extent: Extent) -> Vec<Cell> {
    let mut cells = name_cells(
        extent,
        &advice.namespace,
        Cell::text("WORKLOAD", &advice.workload),
    );
    cells.extend([
        Cell::bytes("PEAK", Some(advice.peak_bytes)),
        Cell::bytes("LIMIT", Some(advice.limit_bytes)),
        Cell::bytes("SUGGESTED", Some(advice.suggested_bytes)),
        Cell::text("TO APPLY THAT", &advice.how),
    ]);
    cells
}

fn pool_cells(pool: &PoolRow, extent: Extent, columns: &Columns) -> Vec<Cell> {
    if let Some(job) = &pool.job {
        let mut cells = location_cells(None, &pool.card);
        cells.extend(figure_cells(&pool.figures, pool.figures.peak_bytes));
        return job_cells("PROCESS", job, cells);
    }
    let name = pool_name(pool);
    let namespace = pool.namespace.as_deref().unwrap_or_default();
    let mut cells = name_cells(extent, namespace, Cell::text("POD", &name));
    cells.extend(location_cells(pool.node.as_deref(), &pool.card));
    cells.extend(figure_cells(&pool.figures, pool.figures.peak_bytes));
    if columns.pool_bursts {
        cells.push(Cell::bytes(
            "SHARE",
            pool.share_bytes.or(pool.figures.limit_bytes),
        ));
        cells.extend(elastic_cells(&pool.figures));
        cells.push(Cell::text("STATE", pool.state.as_deref().unwrap_or("-")));
    }
    if columns.gpu_time {
        cells.push(percent_cell("GPU TIME", "~", pool.gpu_time_percent));
    }
    if columns.compute {
        let compute = pool.compute.unwrap_or_default();
        cells.extend([
            Cell::number("WEIGHT", compute.weight().to_string()),
            percent_cell("MAX TIME", "", compute.limit_percent),
            Cell::text("CLASS", if compute.is_latency { "latency" } else { "-" }),
        ]);
    }
    cells.push(match (&pool.problem, pool.suggested_bytes) {
        (Some(problem), _) => Cell::problem(problem),
        (None, Some(size)) => {
            let suggestion = format!("could shrink to {}", format_bytes(size));
            Cell::styled(style(suggestion).yellow().to_string())
        }
        (None, None) => Cell::empty(),
    });
    cells
}

/// Puts some cells between those that name a job and its command, which can be of any length.
fn job_cells(heading: &'static str, job: &JobDetails, middle: Vec<Cell>) -> Vec<Cell> {
    let command = job.command.as_ref().map(|words| words.join(" "));
    let mut cells = vec![
        Cell::text(heading, &job.pid.to_string()),
        Cell::text("USER", job.user.as_deref().unwrap_or("-")),
        Cell::text("NAME", job.job_name.as_deref().unwrap_or("-")),
    ];
    cells.extend(middle);
    cells.push(Cell::text("COMMAND", command.as_deref().unwrap_or("-")));
    cells
}

fn pending_cells(pod: &PendingRow, extent: Extent) -> Vec<Cell> {
    if let Some(job) = &pod.job {
        return job_cells("WAITING", job, vec![Cell::text("WHY", &pod.why)]);
    }
    let mut cells = name_cells(extent, &pod.namespace, Cell::text("PENDING", &pod.name));
    cells.push(Cell::text("WHY", &pod.why));
    cells
}

fn quota_cells(quota: &QuotaRow, extent: Extent) -> Vec<Cell> {
    let name = match quota.kind {
        QuotaKind::Namespaced => quota.name.clone(),
        QuotaKind::Cluster => format!("{} (cluster)", quota.name),
        QuotaKind::Default => "(default)".into(),
    };
    let mut cells = name_cells(extent, &quota.namespace, Cell::text("QUOTA", &name));
    cells.extend(figure_cells(&quota.figures, quota.booked_bytes));
    cells.extend([
        Cell::bytes("BOOKED", quota.booked_bytes),
        Cell::bytes("GUARANTEED", quota.guaranteed_bytes),
        Cell::number("WAITING", quota.waiting_pods.to_string()),
    ]);
    cells
}

fn name_cells(extent: Extent, namespace: &str, name: Cell) -> Vec<Cell> {
    match extent {
        Extent::AllNamespaces => vec![Cell::text("NAMESPACE", namespace), name],
        Extent::OneNamespace | Extent::Machine => vec![name],
    }
}

fn location_cells(node: Option<&str>, uuid: &str) -> Vec<Cell> {
    let short_uuid: String = uuid.chars().take(UUID_CHARS).collect();
    let card = Cell::text("CARD", &short_uuid);
    match node {
        Some(node) => vec![Cell::text("NODE", node), card],
        None => vec![card],
    }
}

fn figure_cells(figures: &Figures, shaded_bytes: Option<u64>) -> [Cell; 5] {
    let refusals = match figures.refusals {
        None => "-".into(),
        Some(0) => "0".into(),
        Some(count) => style(count).red().to_string(),
    };
    [
        Cell::styled(bar(figures, shaded_bytes).unwrap_or_default()),
        Cell::bytes("USED", figures.used_bytes),
        Cell::bytes("PEAK", figures.peak_bytes),
        Cell::bytes("LIMIT", figures.limit_bytes),
        Cell::number("REFUSED", refusals),
    ]
}

fn percent_cell(heading: &'static str, prefix: &str, percent: Option<u8>) -> Cell {
    Cell::number(
        heading,
        percent.map_or("-".into(), |percent| format!("{prefix}{percent}%")),
    )
}

fn elastic_cells(figures: &Figures) -> [Cell; 2] {
    [
        Cell::bytes("BURST", figures.elastic.map(|elastic| elastic.burst_bytes)),
        Cell::bytes(
            "PARKED",
            figures.elastic.map(|elastic| elastic.parked_bytes),
        ),
    ]
}

/// The whole bar stands for the limit. It is solid as far as the use, and shaded as far as
/// `shaded_bytes`.
fn bar(figures: &Figures, shaded_bytes: Option<u64>) -> Option<String> {
    let limit = figures.limit_bytes.filter(|limit| *limit > 0)?;
    let width_of = |bytes: u64| {
        let width = bytes.saturating_mul(BAR_WIDTH).div_ceil(limit);
        usize::try_from(width.min(BAR_WIDTH)).unwrap_or_default()
    };
    let whole = width_of(limit);
    let solid = figures.used_bytes.map_or(0, width_of);
    let shaded = shaded_bytes.map_or(0, width_of).max(solid);
    let filled = style("█".repeat(solid) + &"▒".repeat(shaded - solid));
    let filled = if solid == whole {
        filled.red()
    } else {
        filled.cyan()
    };
    let rest = style("·".repeat(whole - shaded)).dim();
    Some(format!("{filled}{rest}"))
}
