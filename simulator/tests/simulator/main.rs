//! The simulator as a program, and its API server against the real one.

mod command;
mod model;
