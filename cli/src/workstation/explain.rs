//! Sentences about what a job lacks.

use tranche_core::Bytes;

use super::{
    files::Job,
    queue::Decision,
    room::{Room, size_on},
    users::user_name,
};
use crate::terminal::{format_bytes, format_names};

/// Why a job in the queue has not started.
pub fn why_waiting(job: &Job, decision: &Decision, rooms: &[Room], jobs: &[Job]) -> String {
    let reserved = match decision {
        Decision::Start(_) => return "its turn has come".into(),
        Decision::Skip => return "it is stopped, so other jobs go ahead of it".into(),
        Decision::Wait { reserved } => reserved,
    };
    let more = if job.record.resizes.is_some() {
        " more"
    } else {
        ""
    };
    let shortage = |(room, reserved): (&Room, &Bytes)| {
        let size = size_on(&room.card.uuid, job, jobs);
        let left = room.left() - *reserved;
        (size > left).then(|| {
            format!(
                "{}{more} on GPU {}, which has {} left ({})",
                format_bytes(size.0),
                room.card.index,
                format_bytes(left.0),
                what_is_taken(room, *reserved)
            )
        })
    };
    let shortages: Vec<_> = rooms.iter().zip(reserved).filter_map(shortage).collect();
    if shortages.is_empty() {
        return "it needs a card that is not shown here".into();
    }
    let joint = if job.record.needs_one_card {
        ", or "
    } else {
        ", and "
    };
    format!("it needs {}", shortages.join(joint))
}

/// The warning for a job that starts anyway, if others' bookings leave less than its size.
pub fn overbooking(size: Bytes, room: &Room) -> Option<String> {
    (size > room.left()).then(|| {
        format!(
            "GPU {} is overbooked: this job books {} where {} is left ({}), so it or another job \
             may run out of memory. With --wait, a job waits for room",
            room.card.index,
            format_bytes(size.0),
            format_bytes(room.left().0),
            what_is_taken(room, Bytes::ZERO)
        )
    })
}

fn what_is_taken(room: &Room, reserved: Bytes) -> String {
    let users: Vec<_> = room.users.iter().copied().map(user_name).collect();
    let parts = [
        (room.booked, format!("booked by {}", format_names(&users))),
        (room.outside, "held outside Tranche".into()),
        (reserved, "reserved for jobs ahead in the queue".into()),
    ];
    let parts: Vec<_> = parts
        .iter()
        .filter(|(size, _)| *size > Bytes::ZERO)
        .map(|(size, how)| format!("{} {how}", format_bytes(size.0)))
        .collect();
    parts.join("; ")
}
