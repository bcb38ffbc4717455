//! The slice and the window of each pod on one card. Nothing here does I/O or reads a clock.

use tranche_core::compute::Compute;
use tranche_ledger::compute::{
    CardTime, MAX_SLICE_US, MIN_SLICE_US, Sharing, USUAL_SLICE_US, Window, scale_slice,
};

/// The period of every window, unless the card has a latency pod.
const PERIOD_US: u32 = Window::LIMIT_PERIOD_US;
/// Slices grow by at most this factor for the sake of a pod that has many contexts.
const MAX_GROWTH: u32 = 4;
/// It is long enough for most requests. Two latency pods on one card wait this long for each other.
const LATENCY_SLICE_US: u32 = 16_384;
/// In this time, each busy neighbour of a latency pod has one turn. As with the period of a limit, NVML's
/// samples fall evenly over it.
const TURN_PERIOD_US: u32 = 323_600;
/// Pausing takes a moment, so a turn ends this much before the next begins.
const TURN_GAP_US: u32 = 2000;
/// A pod that would get this percentage of its part keeps its slice.
const NEAR_ENOUGH_PERCENT: u32 = 98;
/// One pod's longer slice takes time from the others, so slices are worked out again, up to this often.
const MAX_ROUNDS: usize = 16;

/// What is known of a pod on the card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pod {
    /// None if it has no compute annotation.
    pub compute: Option<Compute>,
    /// How many of its contexts have work, in hundredths.
    pub contexts: u32,
    /// Whether one of them has lately used whole slices.
    pub is_busy: bool,
}

impl Pod {
    fn weight(self) -> u32 {
        self.compute.unwrap_or_default().weight().into()
    }

    fn limit_percent(self) -> u32 {
        let limit = self.compute.and_then(|compute| compute.limit_percent);
        limit.map_or(100, |percent| percent.clamp(1, 100).into())
    }

    fn is_latency(self) -> bool {
        self.compute.is_some_and(|compute| compute.is_latency)
    }

    fn is_busy_with_limit(self) -> bool {
        self.is_busy && self.limit_percent() < 100
    }

    /// That of all of its contexts together.
    fn longest_slice_us(self) -> u32 {
        MAX_SLICE_US * self.contexts.div_ceil(100).max(1)
    }

    /// In hundredths. A pod that runs for only part of the time needs longer slices, to get what its weight says.
    fn weight_while_running(self) -> u32 {
        self.weight() * 10_000 / self.limit_percent()
    }
}

/// Each pod's part, in the same order. It is empty if the driver's own schedule will do.
pub fn plan(pods: &[Pod]) -> Vec<CardTime> {
    let is_shared = pods.len() > 1 && pods.iter().any(|pod| pod.compute.is_some());
    if !is_shared && pods.iter().all(|pod| pod.limit_percent() == 100) {
        return Vec::new();
    }
    let windows = windows_of_limits(pods);
    if pods.iter().any(|pod| pod.is_latency()) {
        return beside_latency(pods, windows);
    }
    let mut times = by_weight(pods, windows);
    if pods.iter().any(|pod| pod.is_busy_with_limit()) {
        lengthen_slices(pods, &mut times);
    }
    times
}

/// Limited pods should meet as little as they can, so each window starts where the last ended.
fn windows_of_limits(pods: &[Pod]) -> Vec<Window> {
    let mut end = 0;
    let window_of = |pod: &Pod| match pod.limit_percent() {
        100 => Window::ALWAYS,
        percent => {
            end += percent;
            Window::of_limit(end - percent, percent)
        }
    };
    let mut windows: Vec<_> = pods.iter().map(window_of).collect();
    if end > 100 {
        spread_busy_windows(pods, &mut windows);
    }
    windows
}

/// Where the limits do not fit in one period, some windows overlap. The period is then divided among the
/// busy pods alone, and each one's window is centred on its part. No window is made shorter, so a pod can
/// still have the time that the others leave.
fn spread_busy_windows(pods: &[Pod], windows: &mut [Window]) {
    let parts = divide(PERIOD_US, pods, Pod::is_busy_with_limit);
    let total: u32 = parts.iter().flatten().sum();
    let count = u32::try_from(parts.iter().flatten().count()).unwrap_or(u32::MAX);
    let gap = (PERIOD_US - total) / count.max(1);
    let mut start = 0;
    for ((pod, window), part) in pods.iter().zip(windows).zip(parts) {
        let Some(part) = part else { continue };
        let length = Window::length_of_limit(PERIOD_US, pod.limit_percent());
        *window = Window::new(PERIOD_US, PERIOD_US + start - (length - part) / 2, length);
        start += part + gap;
    }
}

fn by_weight(pods: &[Pod], windows: Vec<Window>) -> Vec<CardTime> {
    let has_work = |pod: &&Pod| pod.contexts > 0 || pod.is_busy;
    let working: Vec<_> = pods.iter().filter(has_work).collect();
    // The weight that gets the usual slice. Shorter slices lose time to switching, so it is the least
    // that any one context has. Until two pods have work, all count, so that their slices are ready.
    let counted = if working.len() > 1 {
        working.clone()
    } else {
        pods.iter().collect()
    };
    let per_context =
        |pod: &&Pod| pod.weight_while_running() * 100 / pod.contexts.clamp(100, 100 * MAX_GROWTH);
    let least = counted.iter().map(per_context).min().unwrap_or(1);
    // That gives way if some context's weight would need a longer slice than there can be.
    let most = counted
        .iter()
        .map(|pod| pod.weight() * 10_000 / pod.contexts.max(100))
        .max();
    let fits = |unit: &u32| scale_slice(USUAL_SLICE_US, most.unwrap_or(1), *unit) <= MAX_SLICE_US;
    let unit = (least..).find(fits).unwrap_or(least);

    let time_of = |(pod, window): (&Pod, Window)| {
        let slice_us = scale_slice(USUAL_SLICE_US, pod.weight_while_running(), unit);
        // Its contexts take time only from each other, so they may as well keep whole slices.
        let is_alone = working.len() == 1 && has_work(&pod);
        let slice_us = if is_alone {
            slice_us.max(USUAL_SLICE_US)
        } else {
            slice_us
        };
        CardTime {
            sharing: if is_alone {
                Sharing::Whole
            } else {
                Sharing::Divided
            },
            slice_us: slice_us.min(pod.longest_slice_us()),
            window,
        }
    };
    pods.iter().zip(windows).map(time_of).collect()
}

/// A pod with a limit must get its whole part while its window is open, against whoever else is running
/// then. So each busy pod that would fall short gets a longer slice, as far as there is one.
fn lengthen_slices(pods: &[Pod], times: &mut [CardTime]) {
    let parts = divide(PERIOD_US, pods, |pod| pod.is_busy);
    for _ in 0..MAX_ROUNDS {
        let before = times.to_vec();
        for (place, running_us) in running_times(pods, &before).into_iter().enumerate() {
            let falls_short = |part: &u32| running_us * 100 < part * NEAR_ENOUGH_PERCENT;
            if let Some(part) = parts[place].filter(falls_short) {
                let needed = scale_slice(before[place].slice_us, part, running_us);
                times[place].slice_us = needed.min(pods[place].longest_slice_us());
            }
        }
        if times == before {
            break;
        }
    }
}

/// For how many microseconds of the period each pod runs, if the busy ones use whole slices.
fn running_times(pods: &[Pod], times: &[CardTime]) -> Vec<u32> {
    let busy: Vec<_> = (0..pods.len())
        .filter(|place| pods[*place].is_busy)
        .collect();
    let mut totals = vec![0; pods.len()];
    let mut now = 0;
    while now < u64::from(PERIOD_US) {
        let window = |place: &usize| times[*place].window.at(now);
        let slice = |place: &usize| u64::from(times[*place].slice_us);
        // Until some window opens or closes, the same pods take their slices in turn.
        let lasts = busy
            .iter()
            .map(|place| window(place).1)
            .fold(u64::from(PERIOD_US) - now, u64::min);
        let running = busy.iter().filter(|place| window(place).0);
        let round: u64 = running.clone().map(slice).sum();
        for place in running {
            totals[*place] += u32::try_from(lasts * slice(place) / round).unwrap_or(0);
        }
        now += lasts;
    }
    totals
}

/// Only one busy neighbour runs at a time, and with the shortest slice. So the latency pod waits for one
/// such slice, however many they are. A neighbour with little work is not made to wait for a turn.
fn beside_latency(pods: &[Pod], windows: Vec<Window>) -> Vec<CardTime> {
    let lengths = divide(TURN_PERIOD_US, pods, |pod| pod.is_busy && !pod.is_latency());
    let gap = if lengths.iter().flatten().count() > 1 {
        TURN_GAP_US
    } else {
        0
    };
    let mut start = 0;
    let time_of = |((pod, window), turn): ((&Pod, Window), Option<u32>)| {
        if pod.is_latency() {
            return CardTime {
                sharing: Sharing::Whole,
                slice_us: LATENCY_SLICE_US,
                window,
            };
        }
        let window = turn.map_or(window, |length| {
            start += length;
            Window::new(
                TURN_PERIOD_US,
                start - length,
                length - gap.min(length / 10),
            )
        });
        CardTime {
            sharing: Sharing::Turns,
            slice_us: MIN_SLICE_US,
            window,
        }
    };
    pods.iter().zip(windows).zip(lengths).map(time_of).collect()
}

/// Divides a period by weight among the pods that take part. What a limit leaves over goes to the others.
fn divide(period_us: u32, pods: &[Pod], takes_part: fn(Pod) -> bool) -> Vec<Option<u32>> {
    let mut places: Vec<_> = (0..pods.len())
        .filter(|place| takes_part(pods[*place]))
        .collect();
    // Those that meet their limits soonest come first.
    places.sort_by_key(|place| std::cmp::Reverse(pods[*place].weight_while_running()));
    let mut time_left = period_us;
    let mut weight_left: u32 = places.iter().map(|place| pods[*place].weight()).sum();
    let mut lengths = vec![None; pods.len()];
    for place in places {
        let pod = pods[place];
        let fair = time_left * pod.weight() / weight_left.max(1);
        let length = fair.min(Window::length_of_limit(period_us, pod.limit_percent()));
        time_left -= length;
        weight_left -= pod.weight();
        lengths[place] = Some(length);
    }
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(weight: u8, limit_percent: Option<u8>) -> Pod {
        let compute = Compute {
            weight: Some(weight),
            limit_percent,
            is_latency: false,
        };
        Pod {
            compute: Some(compute),
            contexts: 100,
            is_busy: true,
        }
    }

    fn plain() -> Pod {
        Pod {
            compute: None,
            ..busy(10, None)
        }
    }

    fn server() -> Pod {
        let compute = Compute {
            is_latency: true,
            ..Compute::default()
        };
        Pod {
            compute: Some(compute),
            ..Pod::default()
        }
    }

    /// Each busy pod's percentage of the time, if the driver gives each runnable context its slice in turn.
    /// A context loses `switch_us` of each slice.
    fn exact_percentages(pods: &[Pod], switch_us: u32) -> Vec<f64> {
        let times = plan(pods);
        let mut totals = vec![0.0; pods.len()];
        for now in (0..30_000).map(|step| step * 1013) {
            let running = |(pod, time): (&Pod, &CardTime)| {
                let contexts = pod.contexts / 100;
                let slice = match time.sharing {
                    Sharing::Divided => scale_slice(time.slice_us, 1, contexts),
                    _ => time.slice_us,
                };
                let is_runnable = pod.is_busy && time.window.at(now).0;
                f64::from(u32::from(is_runnable) * contexts * (slice - switch_us))
            };
            let round: Vec<_> = pods.iter().zip(&times).map(running).collect();
            let length: f64 = round.iter().sum();
            for (total, part) in totals.iter_mut().zip(round) {
                *total += part / length.max(1.0) / 300.0;
            }
        }
        totals
    }

    fn percentages(pods: &[Pod]) -> Vec<u32> {
        let rounded = |total: f64| {
            (0..=100)
                .find(|whole| f64::from(*whole) + 0.5 > total)
                .unwrap()
        };
        exact_percentages(pods, 75)
            .into_iter()
            .map(rounded)
            .collect()
    }

    #[test]
    fn the_driver_is_left_alone_where_nobody_asks_or_nobody_else_is_there() {
        for pods in [
            &[plain(), plain()][..],
            &[busy(90, Some(100))],
            &[server()],
            &[],
        ] {
            assert_eq!(plan(pods), []);
        }
    }

    #[test]
    fn weights_give_their_ratios_and_no_slice_is_needlessly_short() {
        for (first, second, expected) in [
            (1, 1, [50, 50]),
            (1, 3, [25, 75]),
            (10, 90, [10, 90]),
            (1, 49, [2, 98]),
            (1, 99, [1, 99]),
        ] {
            let pods = [busy(first, None), busy(second, None)];
            assert_eq!(percentages(&pods), expected);
            assert!(second > 16 * first || plan(&pods)[0].slice_us == USUAL_SLICE_US);
        }
        assert_eq!(percentages(&[plain(), busy(30, None)]), [25, 75]);
    }

    #[test]
    fn weights_hold_within_a_tenth_on_a_card_that_switches_faster_or_more_slowly() {
        for (switch_us, weight) in [(0, 3), (0, 16), (225, 3), (225, 16)] {
            let parts = exact_percentages(&[busy(1, None), busy(weight, None)], switch_us);
            let error = parts[1] / parts[0] / f64::from(weight) - 1.0;
            assert!(error.abs() < 0.1, "{switch_us}, {weight}: {error}");
        }
    }

    /// Were a period to divide NVML's, a pod's GPU time could be any figure at all.
    #[test]
    fn a_hundred_of_nvmls_samples_fall_evenly_over_every_window() {
        let limits = (1..100).map(|percent| Window::of_limit(0, percent));
        let turns = plan(&[server(), plain(), busy(20, None), busy(70, None)]);
        for window in limits.chain(turns.iter().map(|time| time.window)) {
            let percent_open = |first: u64, step: u64, count: usize| {
                let times = (first..).step_by(step.try_into().unwrap()).take(count);
                100 * times.filter(|now| window.at(*now).0).count() / count
            };
            let truth = percent_open(0, 1013, 30_000);
            for first in (0..200_000).step_by(7001) {
                assert!(percent_open(first, 200_000, 100).abs_diff(truth) <= 3);
            }
        }
    }

    #[test]
    fn more_processes_win_no_more_time() {
        for contexts in [200, 400, 1600] {
            let many = Pod {
                contexts,
                ..plain()
            };
            assert!(percentages(&[many, busy(10, None)])[0].abs_diff(50) <= 5);
        }
    }

    #[test]
    fn a_pod_whose_neighbours_are_idle_keeps_whole_slices() {
        let idle = Pod {
            contexts: 0,
            is_busy: false,
            ..busy(100, None)
        };
        let many = Pod {
            contexts: 400,
            ..plain()
        };
        let times = plan(&[many, idle]);
        assert!(times[0].sharing == Sharing::Whole && times[0].slice_us >= USUAL_SLICE_US);
    }

    #[test]
    fn limits_hold_alone_and_together() {
        assert_eq!(percentages(&[busy(10, Some(20))]), [18]);
        assert_eq!(
            percentages(&[busy(10, Some(50)), busy(90, Some(30))]),
            [46, 28]
        );
        assert_eq!(percentages(&[busy(10, Some(20)), plain()]), [17, 83]);
    }

    #[test]
    fn a_limit_well_above_what_a_pods_weight_gives_it_takes_nothing_away() {
        for (weight, neighbours) in [(10, 1), (10, 2), (10, 4), (5, 1), (20, 1)] {
            let mut pods = vec![plain(); neighbours + 1];
            pods[0] = busy(weight, None);
            let part = exact_percentages(&pods, 75)[0];
            for limit in (1..100).filter(|limit| f64::from(*limit) > 1.7 * part || *limit > 80) {
                pods[0] = busy(weight, Some(limit));
                let limited = exact_percentages(&pods, 75)[0];
                assert!((limited - part).abs() < 2.0, "{pods:?}: {limited}");
            }
        }
    }

    #[test]
    fn a_pod_that_is_due_its_whole_limit_gets_the_longest_slice_unless_it_needs_none() {
        let half = busy(10, Some(50));
        assert_eq!(percentages(&[half, plain()]), [43, 57]);
        let light = Pod {
            is_busy: false,
            ..plain()
        };
        let slice_beside = |other| plan(&[half, other])[0].slice_us;
        assert_eq!(slice_beside(plain()), MAX_SLICE_US);
        assert_eq!(slice_beside(light), scale_slice(USUAL_SLICE_US, 2, 1));
    }

    #[test]
    fn an_idle_pods_limit_costs_the_busy_ones_nothing() {
        let half = busy(10, Some(50));
        let idle = Pod {
            contexts: 0,
            is_busy: false,
            ..half
        };
        assert_eq!(percentages(&[half, idle, half, idle]), [46, 0, 46, 0]);
    }

    #[test]
    fn equal_pods_get_equal_time_whatever_their_limits_add_up_to() {
        let limits = [(15, 13.8), (30, 27.6), (50, 46.0), (80, 76.0)];
        for (count, (limit, allowed)) in
            (2..=7u8).flat_map(|count| limits.map(|limit| (count, limit)))
        {
            let mut pods = vec![busy(10, Some(limit)); count.into()];
            let expected = f64::min(allowed, 100.0 / f64::from(count));
            for part in exact_percentages(&pods, 75) {
                assert!((part - expected).abs() < 0.5, "{count} at {limit}%: {part}");
            }
            pods.push(plain());
            let parts = &percentages(&pods)[..count.into()];
            assert!(
                parts.iter().all(|part| part.abs_diff(parts[0]) <= 1),
                "{parts:?}"
            );
        }
    }

    #[test]
    fn the_busy_neighbours_of_a_latency_pod_take_turns_by_weight() {
        let light = Pod {
            is_busy: false,
            ..plain()
        };
        let pods = [plain(), server(), busy(30, None), light, busy(90, Some(20))];
        assert_eq!(percentages(&pods), [20, 0, 61, 0, 18]);
        let times = plan(&pods);
        for now in (0..600_000).step_by(1000) {
            let open = [0, 2, 4].map(|place| u8::from(times[place].window.at(now).0));
            assert!(open.iter().sum::<u8>() <= 1);
        }
        assert_eq!([times[1].window, times[3].window], [Window::ALWAYS; 2]);
    }
}
