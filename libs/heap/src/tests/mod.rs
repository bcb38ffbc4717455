//! The heap against models of a card.

mod model;

mod program;

mod cases;
mod random;
mod waste;
