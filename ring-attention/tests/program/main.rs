//! The built program, through files and flags alone.
#![cfg(test)]

mod bench;
mod files;
mod processes;
mod run;
mod sandbox;
