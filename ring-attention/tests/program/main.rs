//! The built program, through files and flags alone.
#![cfg(test)]

mod about;
mod bench;
mod check;
mod copies;
mod files;
mod logging;
mod masks;
mod memory;
mod names;
mod output;
mod peak;
mod plan;
mod processes;
mod run;
mod sandbox;
mod trace;
