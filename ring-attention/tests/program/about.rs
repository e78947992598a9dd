//! What the program says about itself.

use crate::sandbox::Sandbox;

#[test]
fn the_version_is_the_crates() {
    let stdout = Sandbox::new().start("--version").finish().succeeded().stdout;
    assert_eq!(stdout, format!("ring-attention {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn completions_know_the_commands_and_flags() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = sandbox.start(&format!("completions {shell}")).finish().succeeded().stdout;
        assert!(script.contains("bench-comm") && script.contains("window-left"), "{shell}");
    }
    sandbox.start("completions cmd").finish().failed(2, "possible values: bash");
}
