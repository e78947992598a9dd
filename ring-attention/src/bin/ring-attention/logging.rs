//! Where `tracing` events and spans go: to stderr as `RUST_LOG` says, and into a trace.

use std::{env, io};

use tracing::Level;
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, format::FmtSpan},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::{console, trace};

/// With no `RUST_LOG` and no trace, nothing below a warning is enabled, so spans cost next to nothing.
pub(crate) fn init(tracing: bool) {
    let log = fmt::layer().with_writer(io::stderr).with_ansi(false).log_internal_errors(false);
    let log = match requested() {
        Some(targets) => {
            let log = log.with_timer(fmt::time::uptime()).with_span_events(FmtSpan::CLOSE);
            log.with_filter(targets).boxed()
        }
        None => log.without_time().with_filter(Targets::new().with_default(Level::WARN)).boxed(),
    };
    // This fails only if there is a subscriber already, which then serves.
    tracing_subscriber::registry().with(log).with(tracing.then(trace::layer)).try_init().ok();
}

/// What `RUST_LOG` asks for, if it is set and can be read.
fn requested() -> Option<Targets> {
    let value = env::var_os("RUST_LOG")?;
    let value = value.to_string_lossy();
    let parts: Vec<_> = value.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    if parts.is_empty() {
        return None;
    }
    match parts.join(",").parse::<Targets>() {
        // A list that names only some targets must not hide the warnings of the others.
        Ok(targets) if targets.default_level().is_none() => Some(targets.with_default(Level::WARN)),
        Ok(targets) => Some(targets),
        Err(error) => {
            // The parent has the same variable, and has said so already.
            #[cfg(feature = "tcp")]
            if comm_tcp::LocalProcesses::is_child() {
                return None;
            }
            console::note(&format!(
                "warning: RUST_LOG={value:?} is ignored: {error}. Give a level or a list such as \
                 warn,ring_attention_engine=debug"
            ));
            None
        }
    }
}
