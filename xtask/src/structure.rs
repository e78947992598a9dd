//! What may depend on what: among crates, and among the modules of a crate.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use crate::shell::{self, cargo};

/// The most crates that `comm-core` may bring with it, without its default features.
const CORE_CRATES: usize = 24;

/// Each lists its modules in the order of their layers, lowest first.
const LAYERED: [&str; 2] = ["ring-attention/engine/src", "ring-attention/src"];

pub(crate) fn check() -> Result<()> {
    check_crates()?;
    LAYERED.into_iter().try_for_each(|folder| check_layers(&shell::root().join(folder)))
}

fn check_crates() -> Result<()> {
    let crates = |set: &str| -> Result<BTreeSet<String>> {
        let tree = shell::output(&mut cargo(&format!("tree --locked {set} --prefix none")))?;
        Ok(tree.lines().filter_map(|line| line.split(' ').next()).map(Into::into).collect())
    };
    let core = crates("-p comm-core --no-default-features --edges normal")?;
    ensure!(core.len() <= CORE_CRATES, "comm-core alone needs {} crates: {core:?}", core.len());
    let default = crates("-p ring-attention --edges normal")?;
    for gpu in ["comm-nccl", "cubecl", "cudarc", "wgpu"] {
        ensure!(!default.contains(gpu), "the default build of ring-attention compiles {gpu}");
    }
    for package in ["ring-attention-engine", "ring-attention-python"] {
        let all = crates(&format!("-p {package} --all-features --target all"))?;
        let of_burn = all.iter().find(|name| name.split('-').next() == Some("burn"));
        ensure!(of_burn.is_none(), "{package} depends on {of_burn:?}");
    }
    Ok(())
}

fn check_layers(source: &Path) -> Result<()> {
    let root = fs::read_to_string(source.join("lib.rs"))?;
    let declared = root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let layers: Vec<_> = declared.filter(|&name| name != "tests").collect();
    for (level, layer) in layers.iter().enumerate() {
        for file in files(&source.join(layer))? {
            for name in imported(&fs::read_to_string(&file)?) {
                ensure!(
                    layers[..=level].contains(&name.as_str()),
                    "{} uses crate::{name}, but may use only the modules {:?}",
                    file.display(),
                    &layers[..=level]
                );
            }
        }
    }
    Ok(())
}

/// The Rust files of a module, which is a folder or a single file.
fn files(module: &Path) -> Result<Vec<PathBuf>> {
    if !module.is_dir() {
        let is_rust = module.extension().is_none_or(|it| it == "rs");
        return Ok(Vec::from_iter(is_rust.then(|| module.with_extension("rs"))));
    }
    let nested = fs::read_dir(module)?.map(|entry| files(&entry?.path()));
    Ok(nested.collect::<Result<Vec<_>>>()?.concat())
}

/// The first name of each path from `crate::` in the code. Comments, unit tests and the paths in
/// exported macros do not count.
fn imported(text: &str) -> BTreeSet<String> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or(text);
    let code: String = code.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let mut names = BTreeSet::new();
    for path in code.replace("$crate::", "").split("crate::").skip(1) {
        let mut add = |from: usize| {
            let rest = path[from..].trim_start();
            names.insert(rest.chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect())
        };
        add(0);
        let mut depth = 0;
        for (index, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => drop(add(index + 1)),
                _ => {}
            }
        }
    }
    names.remove("");
    names
}

#[cfg(test)]
mod tests {
    #[test]
    fn imports_are_found_in_lists_and_in_expressions_but_not_in_comments() {
        let text =
            "/// [`crate::A`]\nuse crate::{\n b::{x, y},\n c,\n};\nfn f() { crate::d::g({1, z}) }";
        assert_eq!(Vec::from_iter(super::imported(text)), ["b", "c", "d"]);
    }
}
