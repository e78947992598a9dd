//! Writing a model's folder, which appears whole or not at all.

use std::{
    fs::{self, File},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{Tensor, TensorData},
};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    model::Llama,
    source::Source,
    weights::{Names, WHOLE},
};

/// Files that training does not change, and that are copied if the model has them.
const UNCHANGED: [&str; 4] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
];

#[derive(Clone)]
pub(crate) struct Destination {
    folder: PathBuf,
    config: Value,
    unchanged: Vec<(&'static str, PathBuf)>,
}

impl Destination {
    /// Checks now, before hours of training, that the model can be saved.
    pub(crate) fn new(folder: &Path, source: &Source) -> Result<Self> {
        let is_free = fs::read_dir(folder)
            .map_or_else(|_| fs::symlink_metadata(folder).is_err(), |mut it| it.next().is_none());
        ensure!(is_free, "{} exists: remove it, or give another --output", folder.display());
        let folder = fs::canonicalize(folder).or_else(|_| path::absolute(folder))?;

        let mut unchanged = Vec::new();
        for name in UNCHANGED {
            unchanged.extend(source.find(name)?.map(|path| (name, path)));
        }
        let template = "chat_template.jinja";
        unchanged.extend(source.at_hand(template).map(|path| (template, path)));
        let mut config = source.json("config.json")?;
        // `transformers` would round the weights to the dtype that is named here.
        config["torch_dtype"] = "float32".into();
        config["dtype"] = "float32".into();

        let destination = Self { folder, config, unchanged };
        destination.draft()?;
        Ok(destination)
    }

    pub(crate) fn save(&self, model: &Llama, names: &Names) -> Result<()> {
        let draft = self.draft()?;
        self.fill(draft.path(), model, names)
            .and_then(|()| Ok(fs::rename(draft.path(), &self.folder)?))
            .with_context(|| format!("cannot save the model in {}", self.folder.display()))
    }

    /// A folder beside the real one. It is removed when dropped.
    fn draft(&self) -> Result<TempDir> {
        let parent = self.folder.parent().unwrap_or(&self.folder);
        let draft = fs::create_dir_all(parent)
            .and_then(|()| tempfile::Builder::new().prefix(".unfinished-").tempdir_in(parent));
        draft.with_context(|| format!("cannot write in {}", parent.display()))
    }

    fn fill(&self, draft: &Path, model: &Llama, names: &Names) -> Result<()> {
        let config = draft.join("config.json");
        fs::write(&config, format!("{:#}\n", self.config))?;
        for (name, path) in &self.unchanged {
            fs::write(draft.join(name), fs::read(path)?)?;
        }

        let mut tensors = Tensors { names, found: Vec::new() };
        model.visit(&mut tensors);
        let mut views = Vec::new();
        for (name, data) in &tensors.found {
            ensure!(data.iter::<f32>().all(f32::is_finite), "{name} is no longer finite");
            views
                .push((name, TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes())?));
        }
        let (format, weights) = ([("format".into(), "pt".into())], draft.join(WHOLE));
        safetensors::serialize_to_file(views, Some(format.into()), &weights)?;
        // That made a file for its owner alone.
        fs::set_permissions(weights, fs::metadata(config)?.permissions())?;

        for entry in fs::read_dir(draft)? {
            File::options().append(true).open(entry?.path())?.sync_all()?;
        }
        Ok(())
    }
}

/// Collects the parameters, named and laid out as they were in the checkpoint.
struct Tensors<'a> {
    names: &'a Names,
    found: Vec<(&'a str, TensorData)>,
}

impl ModuleVisitor for Tensors<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (name, tensor) = (&self.names[&param.id], param.val().without_autodiff());
        let tensor = if name.transposed { tensor.transpose() } else { tensor };
        self.found.push((&name.text, tensor.into_data()));
    }
}
