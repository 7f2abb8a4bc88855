//! These compare speeds, so CI runs them with nothing beside them. It finds them by this name.

mod faults;
mod operating;
