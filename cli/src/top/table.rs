//! A view as tables with bars.

use console::{Alignment, measure_text_width, pad_str, style, truncate_str};

use super::view::{Figures, View};
use crate::terminal::{plain, short};

const BAR: u64 = 20;
/// The columns whose cells stand to the right.
const NUMBERS: [&str; 7] = [
    "USED",
    "PEAK",
    "LIMIT",
    "REFUSED",
    "BOOKED",
    "GUARANTEED",
    "WAITING",
];

/// Each cell after its column's title.
type Row = Vec<(&'static str, String)>;

pub fn all(view: &View) -> String {
    let place = |node: &Option<String>, uuid: &str| {
        let card = ("CARD", plain(&uuid.chars().take(12).collect::<String>()));
        node.iter()
            .map(|node| ("NODE", plain(node)))
            .chain([card])
            .collect::<Row>()
    };
    let named = |title, namespace: &str, name: &str| {
        let namespace = view
            .names_namespaces
            .then(|| ("NAMESPACE", plain(namespace)));
        namespace
            .into_iter()
            .chain([(title, plain(name))])
            .collect::<Row>()
    };
    let cards = view.cards.iter().map(|card| {
        let booked = Some(card.booked_bytes);
        let model = vec![("MODEL", plain(card.model.trim_start_matches("NVIDIA ")))];
        [
            place(&card.node, &card.uuid),
            model,
            figures(&card.figures, booked),
            vec![
                ("BOOKED", amount(booked)),
                ("", card.problem.as_deref().map(alarm).unwrap_or_default()),
            ],
        ]
        .concat()
    });
    let pools = view.pools.iter().map(|pool| {
        let name = match pool.is_one_of_several {
            true => format!("{}/{}", pool.name, pool.containers.join(",")),
            false => pool.name.clone(),
        };
        let note = match (&pool.problem, pool.suggested_bytes) {
            (Some(problem), _) => alarm(problem),
            (None, Some(size)) => style(format!("{} would do", short(size)))
                .yellow()
                .to_string(),
            (None, None) => String::new(),
        };
        let title = if view.is_local { "PROCESS" } else { "POD" };
        let who = named(title, pool.namespace.as_deref().unwrap_or_default(), &name);
        [
            who,
            place(&pool.node, &pool.card),
            figures(&pool.figures, pool.figures.peak_bytes),
            vec![("", note)],
        ]
        .concat()
    });
    let waiting = view.waiting.iter().map(|pod| {
        [
            named("PENDING", &pod.namespace, &pod.name),
            vec![("WHY", plain(&pod.why))],
        ]
        .concat()
    });
    let quotas = view.quotas.iter().map(|quota| {
        let rest = vec![
            ("BOOKED", amount(quota.booked_bytes)),
            ("GUARANTEED", amount(quota.guaranteed_bytes)),
            ("WAITING", quota.waiting_pods.to_string()),
        ];
        [
            named("QUOTA", &quota.namespace, &quota.name),
            figures(&quota.figures, quota.booked_bytes),
            rest,
        ]
        .concat()
    });
    let mut notes: String = view.notes.iter().map(|note| plain(note) + "\n").collect();
    if view.cards.is_empty() && notes.is_empty() {
        notes = "No card is shared. `tranche doctor` says why.\n".into();
    }
    let parts = [
        table(cards),
        table(pools),
        table(waiting),
        table(quotas),
        notes,
    ];
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}

/// The same text, cut to fit a screen of this height and width, in place of what is there.
pub fn over_the_screen(text: &str, (height, width): (u16, u16)) -> String {
    let (count, room) = (text.lines().count(), usize::from(height).max(3) - 1);
    let more = (count > room).then(|| format!("and {} more lines", count - room + 1));
    let lines = text
        .lines()
        .take(room - usize::from(more.is_some()))
        .chain(more.as_deref());
    let lines: String = lines
        .map(|line| {
            format!(
                "{}\x1b[K\n",
                truncate_str(line, usize::from(width).max(2) - 1, "…")
            )
        })
        .collect();
    format!("\x1b[H{lines}\x1b[J")
}

fn alarm(problem: &str) -> String {
    style(plain(problem)).red().to_string()
}

fn amount(bytes: Option<u64>) -> String {
    bytes.map_or("-".into(), short)
}

/// The bar is solid as far as the use, and shaded as far as `mark`.
fn figures(figures: &Figures, mark: Option<u64>) -> Row {
    let cells = |bytes: Option<u64>| {
        let (bytes, whole) = bytes.zip(figures.limit_bytes.filter(|it| *it > 0))?;
        usize::try_from(bytes.saturating_mul(BAR).div_ceil(whole).min(BAR)).ok()
    };
    let bar = cells(figures.limit_bytes).map(|all| {
        let used = cells(figures.used_bytes).unwrap_or(0);
        let marked = cells(mark).unwrap_or(0).max(used);
        let full = style("█".repeat(used) + &"▒".repeat(marked - used));
        format!(
            "{}{}",
            if used == all { full.red() } else { full.cyan() },
            style("·".repeat(all - marked)).dim()
        )
    });
    let refusals = match figures.refusals {
        Some(count @ 1..) => style(count).red().to_string(),
        other => other.map_or("-", |_| "0").into(),
    };
    vec![
        ("", bar.unwrap_or_default()),
        ("USED", amount(figures.used_bytes)),
        ("PEAK", amount(figures.peak_bytes)),
        ("LIMIT", amount(figures.limit_bytes)),
        ("REFUSED", refusals),
    ]
}

fn table(rows: impl Iterator<Item = Row>) -> String {
    let mut rows: Vec<_> = rows.collect();
    let Some(first) = rows.first() else {
        return String::new();
    };
    let bold = |title: &str| {
        if title.is_empty() {
            String::new()
        } else {
            style(title).bold().to_string()
        }
    };
    rows.insert(
        0,
        first
            .iter()
            .map(|(title, _)| (*title, bold(title)))
            .collect(),
    );
    let width = |column| {
        rows.iter()
            .filter_map(|row: &Row| row.get(column))
            .map(|(_, cell): &(_, String)| measure_text_width(cell))
            .max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Row| {
        let cells = row.iter().zip(&widths).map(|((title, cell), width)| {
            let side = if NUMBERS.contains(title) {
                Alignment::Right
            } else {
                Alignment::Left
            };
            pad_str(cell, *width, side, None)
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
