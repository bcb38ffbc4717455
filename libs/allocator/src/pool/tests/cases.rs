//! Particular promises, on the same model.

use super::*;

/// 2 GiB of 4 MiB blocks, of which every other one is freed, in a pool that has had large blocks.
fn chequered(limit: u64) -> (Program, Option<(Lane, usize)>) {
    let mut program = Program::new(80 * GIB);
    let lane = Some(program.open(false));
    let large = program.alloc(lane, 2 * GIB, ALIGNMENT).unwrap();
    program.free(large);
    program.pool.usage.limit = limit;
    let blocks: Vec<_> = (0..512)
        .map(|_| program.alloc(lane, 4 * MIB, ALIGNMENT).unwrap())
        .collect();
    blocks
        .iter()
        .step_by(2)
        .for_each(|block| program.free(*block));
    (program, lane)
}

#[test]
fn shrinking_returns_every_free_page_between_small_blocks() {
    let (mut program, _) = chequered(u64::MAX);
    program.pool.shrink(Patience::Endless).unwrap();
    assert_eq!(program.model().held(), GIB);
}

#[test]
fn scattered_free_pages_serve_one_large_block() {
    let (mut program, lane) = chequered(2150 * MIB);
    program.alloc(lane, GIB, ALIGNMENT).unwrap();
    program.check_books();
}

#[test]
fn after_defragmenting_a_large_block_needs_no_mapping() {
    let (mut program, lane) = chequered(2150 * MIB);
    program.pool.defragment().unwrap();
    let pages = program.model().pages.clone();
    program.alloc(lane, GIB, ALIGNMENT).unwrap();
    assert_eq!(program.model().pages, pages);
}

#[test]
fn reuse_on_one_stream_places_no_fence() {
    let mut program = Program::new(GIB);
    let lane = Some(program.open(false));
    let first = program.alloc(lane, 8 * MIB, ALIGNMENT).unwrap();
    program.free(first);
    let before = program.model().fences_placed;
    for size in (1..1000).map(|it| it * 8192 + ALIGNMENT) {
        let block = program.alloc(lane, size, ALIGNMENT).unwrap();
        program.free(block);
    }
    assert_eq!(
        (program.model().fences_placed, program.model().held()),
        (before, 8 * MIB)
    );
}

#[test]
fn an_idle_stream_hands_its_memory_on_and_a_busy_one_is_not_waited_for() {
    let mut program = Program::new(GIB);
    let [first, second, third] = [(); 3].map(|()| program.open(false));
    let block = program.alloc(Some(first), 16 * MIB, ALIGNMENT).unwrap();
    program.free(block);
    assert_ne!(
        program.alloc(Some(second), 16 * MIB, ALIGNMENT),
        Some(block)
    );
    assert_eq!(program.model().queues[first.1].done, 0);
    program.model().finish(first.1, u64::MAX);
    assert_eq!(program.alloc(Some(third), 16 * MIB, ALIGNMENT), Some(block));
}

#[test]
fn a_pipeline_between_busy_streams_stops_growing() {
    const LAG: u64 = 10;
    for recorded in [false, true] {
        let mut program = Program::new(80 * GIB);
        let [(home, home_queue), (away, away_queue)] = [(); 2].map(|()| program.open(false));
        for _ in 0..2000 {
            let block = program.pool.alloc(home, 8 * MIB, ALIGNMENT, true).unwrap();
            recorded.then(|| program.pool.record_use(block, away).unwrap());
            program
                .pool
                .free(block, Some(if recorded { home } else { away }))
                .unwrap();
            for index in [home_queue, away_queue] {
                let queue = &mut program.model().queues[index];
                queue.given += 1;
                queue.done = queue.given.saturating_sub(LAG);
            }
        }
        assert!(
            program.pool.usage.peak_held <= 4 * LAG * 8 * MIB,
            "{:?}",
            program.pool.usage
        );
    }
}

#[test]
fn a_huge_block_has_coarse_pages_unless_they_would_not_fit() {
    for (size, page) in [(6 * GIB, COARSE_PAGE), (7 * GIB + FINE_PAGE, FINE_PAGE)] {
        let mut program = Program::new(7 * GIB + FINE_PAGE);
        program.alloc(None, size, ALIGNMENT).unwrap();
        assert!(program.model().pages.values().all(|found| *found == page));
    }
}

#[test]
fn headroom_is_left_free() {
    let mut program = Program::new(GIB);
    program.pool.usage.headroom = 100 * MIB;
    while program.alloc(None, MIB, ALIGNMENT).is_some() {}
    assert_eq!(program.model().held(), GIB - 100 * MIB);
}

#[test]
fn a_shelf_rounds_up_by_at_most_an_eighth() {
    for size in 1..=MIB {
        let rounded = shelf_size(size).unwrap();
        assert!((size..=(size + size / 8).next_multiple_of(ALIGNMENT)).contains(&rounded));
        assert_eq!(
            (rounded % ALIGNMENT, shelf_size(rounded)),
            (0, Some(rounded))
        );
    }
}

#[test]
fn classes_rise_with_size() {
    let sizes = (1..5000).chain((13..40).flat_map(|bit| [(1 << bit) - 1, 1 << bit]));
    assert!(
        sizes
            .map(|units| bins::class_of(units * ALIGNMENT))
            .is_sorted()
    );
}
