//! `peak`.

use serde_json::Value;

use crate::sandbox::Sandbox;

#[test]
fn each_rate_can_be_measured_alone() {
    for (only, field) in [
        ("fma", "fma_flops_per_second"),
        ("product", "product_flops_per_second"),
        ("read", "read_bytes_per_second"),
    ] {
        let words = format!("peak --json --bytes 4KiB --only {only}");
        let stdout = Sandbox::new().start(&words).finish().succeeded().stdout;
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert!(report[field].as_f64() > Some(0.0) && report["kernel"].is_string(), "{report}");
        assert_eq!(report.as_object().unwrap().len(), 2, "{report}");
    }
}

#[test]
fn the_text_has_every_rate() {
    let stdout = Sandbox::new().start("peak --bytes 1MiB").finish().succeeded().stdout;
    let names: Vec<_> = stdout.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["kernel", "fma", "product", "read"]);
}

#[test]
fn a_buffer_that_is_too_small_or_too_large_is_refused() {
    Sandbox::new().start("peak --bytes 8").finish().failed(2, "4KiB or more");
    #[cfg(target_os = "linux")]
    Sandbox::new().start("peak --bytes 999999GiB").finish().failed(2, "of memory");
}
