//! The built program, through files and flags alone.
#![cfg(test)]

mod about;
mod bench;
mod files;
mod plan;
mod processes;
mod run;
mod sandbox;
