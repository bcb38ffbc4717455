//! Particular promises of the heap, checked on the model.

use super::{
    model::{GIB, MIB},
    program::{LastFence, Program, Stream},
};
use crate::{ALIGNMENT, COARSE_PAGE, FINE_PAGE, Request, SizeClass, Timeout, bins::bin_of};

/// 2 GiB of 4 MiB blocks, of which every other one is freed, in a heap that has had large blocks.
fn fragmented(limit: u64) -> (Program, Option<Stream>) {
    let mut program = Program::new(80 * GIB);
    let stream = Some(program.open_stream());
    let large = program.alloc(stream, 2 * GIB, ALIGNMENT).unwrap();
    program.free(large);
    program.heap.usage.limit = limit;
    let blocks: Vec<_> = (0..512)
        .map(|_| program.alloc(stream, 4 * MIB, ALIGNMENT).unwrap())
        .collect();
    for block in blocks.into_iter().step_by(2) {
        program.free(block);
    }
    (program, stream)
}

#[test]
fn trimming_returns_every_free_page_between_small_blocks() {
    let (mut program, _) = fragmented(u64::MAX);
    program.heap.trim(Timeout::Never).unwrap();
    assert_eq!(program.model().held(), GIB);
}

#[test]
fn scattered_free_pages_serve_one_large_block() {
    let (mut program, stream) = fragmented(2150 * MIB);
    program.alloc(stream, GIB, ALIGNMENT).unwrap();
    program.check_usage();
}

#[test]
fn after_defragmenting_a_large_block_needs_no_mapping() {
    let (mut program, stream) = fragmented(2150 * MIB);
    program.heap.defragment().unwrap();
    let pages = program.model().pages.clone();
    program.alloc(stream, GIB, ALIGNMENT).unwrap();
    assert_eq!(program.model().pages, pages);
}

#[test]
fn reuse_on_one_stream_places_no_fence() {
    let mut program = Program::new(GIB);
    let stream = Some(program.open_stream());
    let first = program.alloc(stream, 8 * MIB, ALIGNMENT).unwrap();
    program.free(first);
    let fences_before = program.model().fences_placed;
    for size in (1..1000).map(|step| step * 8192 + ALIGNMENT) {
        let block = program.alloc(stream, size, ALIGNMENT).unwrap();
        program.free(block);
    }
    assert_eq!(program.model().fences_placed, fences_before);
    assert_eq!(program.model().held(), 8 * MIB);
}

#[test]
fn an_idle_stream_hands_its_memory_on_and_a_busy_one_is_not_waited_for() {
    let mut program = Program::new(GIB);
    let [first, second, third] = [(); 3].map(|()| program.open_stream());
    let block = program.alloc(Some(first), 16 * MIB, ALIGNMENT).unwrap();
    program.free(block);
    assert_ne!(
        program.alloc(Some(second), 16 * MIB, ALIGNMENT),
        Some(block)
    );
    assert_eq!(program.model().queues[first.queue].done, 0);
    program.model().finish(first.queue, u64::MAX);
    assert_eq!(program.alloc(Some(third), 16 * MIB, ALIGNMENT), Some(block));
}

#[test]
fn a_pipeline_between_busy_streams_stops_growing() {
    const LAG: u64 = 10;
    for records_stream in [false, true] {
        let mut program = Program::new(80 * GIB);
        let [producer, consumer] = [(); 2].map(|()| program.open_stream());
        for _ in 0..2000 {
            let heap = &mut program.heap;
            let block = heap.alloc(producer.list, Request::new(8 * MIB)).unwrap();
            if records_stream {
                heap.record_stream(block, consumer.list).unwrap();
                heap.free(block, Some(producer.list)).unwrap();
            } else {
                heap.free(block, Some(consumer.list)).unwrap();
            }
            for stream in [producer, consumer] {
                let queue = &mut program.model().queues[stream.queue];
                queue.submitted += 1;
                queue.done = queue.submitted.saturating_sub(LAG);
            }
        }
        let usage = program.heap.usage;
        assert!(usage.peak_held <= 4 * LAG * 8 * MIB, "{usage:?}");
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
fn closed_lists_are_not_polled_again() {
    let mut program = Program::new(4 * GIB);
    let streams: Vec<_> = (0..1000).map(|_| program.open_stream()).collect();
    for stream in &streams {
        let block = program.alloc(Some(*stream), 2 * MIB, ALIGNMENT).unwrap();
        program.free(block);
        program.model().finish(stream.queue, u64::MAX);
    }
    for _ in streams {
        program.close(0, LastFence::Placed);
    }
    assert_eq!(program.heap.free_lists.active_count(), 1);
}

#[test]
fn headroom_is_left_free() {
    let mut program = Program::new(GIB);
    program.heap.usage.headroom = 100 * MIB;
    while program.alloc(None, MIB, ALIGNMENT).is_some() {}
    assert_eq!(program.model().held(), GIB - 100 * MIB);
}

#[test]
fn a_cache_rounds_up_by_at_most_an_eighth() {
    for size in 1..=MIB {
        let class = SizeClass::of(size).unwrap();
        let rounded = class.size();
        assert!((size..=(size + size / 8).next_multiple_of(ALIGNMENT)).contains(&rounded));
        assert!(rounded.is_multiple_of(ALIGNMENT));
        assert_eq!(SizeClass::of(rounded), Some(class));
    }
    assert_eq!(SizeClass::of(MIB + 1), None);
}

#[test]
fn size_classes_rise_with_size() {
    let around_doublings = (13..40).flat_map(|bit| [(1 << bit) - 1, 1 << bit]);
    let units = (1..5000).chain(around_doublings);
    assert!(units.map(|units| bin_of(units * ALIGNMENT)).is_sorted());
}
