//! Random programs, with the model's checks after every step.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{
    model::GIB,
    program::{LastFence, Program},
};
use crate::{ALIGNMENT, Timeout};

const MAX_STREAMS: usize = 5;

/// The random numbers that choose one step of a program.
#[derive(Clone, Copy, Debug)]
struct Step {
    action: u8,
    which_stream: usize,
    which_block: usize,
    /// The number of bits in a size.
    scale: u32,
    random: u64,
}

fn any_step() -> impl Strategy<Value = Step> {
    let numbers = (
        0u8..24,
        any::<usize>(),
        any::<usize>(),
        0u32..20,
        any::<u64>(),
    );
    numbers.prop_map(|(action, which_stream, which_block, scale, random)| Step {
        action,
        which_stream,
        which_block,
        scale,
        random,
    })
}

fn any_limit() -> impl Strategy<Value = u64> {
    prop_oneof![
        Just(u64::MAX),
        (1u64..1 << 21).prop_map(|units| units * ALIGNMENT)
    ]
}

/// A step that does not apply just now opens a stream instead.
fn run(program: &mut Program, step: Step) {
    let stream_index = step.which_stream.checked_rem(program.streams.len());
    let stream = stream_index.map(|index| program.streams[index]);
    let block_index = step.which_block.checked_rem(program.homes.len());
    let block = block_index.and_then(|index| program.homes.keys().copied().nth(index));
    let size = (1 + step.random % (1 << step.scale)) * ALIGNMENT;
    match (step.action, stream, block) {
        (0..=6, ..) => _ = program.alloc(stream, size, ALIGNMENT),
        (7, ..) => _ = program.alloc(stream, size, ALIGNMENT << (step.which_block % 15)),
        (8, ..) => _ = program.alloc(None, size, ALIGNMENT),
        (9..=12, _, Some(block)) => program.free(block),
        (13, Some(stream), Some(block)) if program.homes[&block].is_some() => {
            program.free_on(block, stream);
        }
        (14, Some(stream), Some(block)) => {
            // The use of a block for any stream need not be recorded, unless a graph uses it.
            if program.homes[&block].is_some() || program.model().is_graph(stream.queue) {
                program.heap.record_stream(block, stream.list).unwrap();
            }
            program.model().access(block, stream.queue);
        }
        (15 | 16, Some(stream), _) if !program.model().is_graph(stream.queue) => {
            program.model().finish(stream.queue, step.random % 64);
        }
        (17, Some(_), _) => {
            let last_fence = match step.random % 2 {
                0 => LastFence::Placed,
                _ => LastFence::Missing,
            };
            program.close(stream_index.unwrap(), last_fence);
        }
        (18, ..) => {
            let timeout = [Timeout::Never, Timeout::IMMEDIATE][step.which_block % 2];
            program.heap.trim(timeout).unwrap();
        }
        (19, ..) if step.scale < 5 => program.heap.defragment().unwrap(),
        (19, ..) if step.scale == 5 => program.heap.vacate_caches(),
        (19, _, Some(block)) => program.heap.remove_from_cache(block).unwrap(),
        (20, ..) => {
            program.heap.fence_all();
            program.model().refuses_fences = step.scale < 5;
        }
        _ if program.streams.len() >= MAX_STREAMS => {}
        (21, ..) => program.open_graph(),
        _ => _ = program.open_stream(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        cases: 1500,
        ..ProptestConfig::default()
    })]

    #[test]
    fn blocks_never_overlap_none_is_reused_early_and_the_usage_is_exact(
        limit in any_limit(),
        steps in vec(any_step(), 1..250),
    ) {
        let mut program = Program::new(GIB);
        program.heap.usage.limit = limit;
        for step in steps {
            run(&mut program, step);
            program.check_usage();
        }
        program.check_nothing_is_lost();
    }
}
