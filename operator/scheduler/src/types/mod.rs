//! The plain data that the scheduler is given. The operator's `index` makes it from API objects.

pub mod labels;
pub mod object;

pub mod assignment;
pub mod node;
pub mod pod;
pub mod specs;

pub mod event;
