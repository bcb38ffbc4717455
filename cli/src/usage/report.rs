//! The report. This is also its JSON, so fields may be added but never changed.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::{
    gaps::Gap,
    period::{Period, format_time},
    prices::{Price, price_of},
    totals::{Account, Amounts},
};

/// The byte-seconds in one GiB-hour.
pub const GIB_HOUR: f64 = (1u64 << 30) as f64 * 3600.0;

/// What a row is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    #[value(alias = "teams")]
    Team,
    #[value(aliases = ["namespaces", "ns"])]
    Namespace,
    #[value(alias = "workloads")]
    Workload,
    #[value(alias = "models")]
    Model,
}

impl Grouping {
    pub fn heading(self) -> &'static str {
        match self {
            Self::Team => "TEAM",
            Self::Namespace => "NAMESPACE",
            Self::Workload => "WORKLOAD",
            Self::Model => "MODEL",
        }
    }

    fn name_of(self, account: &Account) -> String {
        match self {
            Self::Team => account.team.clone(),
            Self::Namespace => account.namespace.clone(),
            Self::Workload => format!("{}/{}", account.namespace, account.workload),
            Self::Model => account.model.clone(),
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub since: String,
    pub until: String,
    pub by: Grouping,
    /// The most wasteful first.
    pub rows: Vec<Row>,
    pub total: Figures,
    pub gaps: Vec<GapRow>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub booked_byte_seconds: f64,
    pub used_byte_seconds: f64,
    pub burst_byte_seconds: f64,
    /// Held in host memory, and not on a card.
    pub parked_byte_seconds: f64,
    /// An estimate of the time that cards spent on the work. It is never priced.
    pub gpu_seconds: f64,
    /// Booked and not used.
    pub wasted_byte_seconds: f64,
    /// Of what was booked, and of the burst. It is null if no price was given.
    pub cost: Option<f64>,
}

#[derive(Serialize)]
pub struct GapRow {
    /// Null if the gap is in the operator's metrics.
    pub node: Option<String>,
    pub since: String,
    pub until: String,
}

impl Figures {
    fn add(
        &mut self,
        Amounts {
            booked,
            used,
            burst,
            parked,
            gpu_seconds,
        }: Amounts,
        price: Option<f64>,
    ) {
        self.booked_byte_seconds += booked;
        self.used_byte_seconds += used;
        self.burst_byte_seconds += burst;
        self.parked_byte_seconds += parked;
        self.gpu_seconds += gpu_seconds;
        self.wasted_byte_seconds += (booked + burst - used).max(0.0);
        if let Some(price) = price {
            *self.cost.get_or_insert(0.0) += (booked + burst) / GIB_HOUR * price;
        }
    }
}

impl Report {
    pub fn new(
        period: Period,
        by: Grouping,
        totals: BTreeMap<Account, Amounts>,
        prices: &[Price],
        gaps: Vec<Gap>,
    ) -> Result<Self> {
        let mut by_name = BTreeMap::<String, Figures>::new();
        let mut total = Figures {
            cost: (!prices.is_empty()).then_some(0.0),
            ..Figures::default()
        };
        for (account, amounts) in totals {
            let price = total
                .cost
                .map(|_| price_of(prices, &account.model))
                .transpose()?;
            by_name
                .entry(by.name_of(&account))
                .or_default()
                .add(amounts, price);
            total.add(amounts, price);
        }
        let mut rows: Vec<_> = by_name
            .into_iter()
            .map(|(name, figures)| Row { name, figures })
            .collect();
        rows.sort_by(|a, b| {
            b.figures
                .wasted_byte_seconds
                .total_cmp(&a.figures.wasted_byte_seconds)
        });
        let gaps = gaps.into_iter().map(|Gap { node, period }| GapRow {
            node,
            since: format_time(period.since),
            until: format_time(period.until),
        });
        Ok(Self {
            since: format_time(period.since),
            until: format_time(period.until),
            by,
            rows,
            total,
            gaps: gaps.collect(),
        })
    }
}
