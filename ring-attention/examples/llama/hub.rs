//! Downloads from the Hugging Face hub, into the cache that `transformers` uses too.
//!
//! The crate hf-hub fails on mirrors that send no ETag with a part of a file, and waits for ever on a
//! server that has gone silent.

use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use ureq::{AgentBuilder, RedirectAuthHeaders, Response};

use crate::report::progress;

pub(crate) struct Hub {
    pub(crate) endpoint: String,
    pub(crate) cache: PathBuf,
    pub(crate) token: Option<String>,
    pub(crate) offline: bool,
    pub(crate) use_proxy: bool,
    /// The longest that a download may stand still.
    pub(crate) patience: Duration,
    pub(crate) show_progress: bool,
}

/// One commit of a model, so that its files belong together.
pub(crate) struct Snapshot {
    pub(crate) hub: Hub,
    pub(crate) folder: PathBuf,
    root: PathBuf,
    url: String,
}

impl Hub {
    pub(crate) fn from_environment(show_progress: bool) -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let home = home.context("there is no home folder to keep the model in: set HF_HOME")?;
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        Ok(Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().into()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            use_proxy: true,
            patience: Duration::from_secs(300),
            show_progress,
        })
    }

    /// The commit that the cache has, or else the latest.
    pub(crate) fn snapshot(self, name: &str) -> Result<Snapshot> {
        let root = self.cache.join(format!("models--{}", name.replace('/', "--")));
        let resolve = format!("{}/{name}/resolve", self.endpoint.trim_end_matches('/'));
        let main = root.join("refs/main");
        if !main.exists() {
            ensure!(!self.offline, "it has not been downloaded, and HF_HUB_OFFLINE is set");
            let response = self.ask("HEAD", &format!("{resolve}/main/config.json"))?;
            let response = response.context("the hub has no such model")?;
            let commit = response.header("x-repo-commit").filter(|commit| is_commit(commit));
            let commit = commit.context("the hub names no commit: has the model been renamed?")?;
            create(&root, &main, || Ok(Some(commit.as_bytes())))?;
        }
        let commit = fs::read_to_string(&main)?.trim().to_owned();
        ensure!(is_commit(&commit), "{} names no commit: remove it", main.display());
        let (folder, url) = (root.join("snapshots").join(&commit), format!("{resolve}/{commit}"));
        Ok(Snapshot { hub: self, folder, root, url })
    }

    /// None if there is no such file.
    fn ask(&self, method: &str, url: &str) -> Result<Option<Response>> {
        // The commit is in the first answer, and not in that of the server that it redirects to.
        let agent = AgentBuilder::new().redirects(if method == "HEAD" { 0 } else { 5 });
        let agent = agent.redirect_auth_headers(RedirectAuthHeaders::SameHost);
        let agent = agent.try_proxy_from_env(self.use_proxy).timeout_read(self.patience);
        let mut request = agent.build().request(method, url);
        if let Some(token) = &self.token {
            // ureq's own error would show it.
            ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "the token is malformed");
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::Status(404, _)) => Ok(None),
            Err(ureq::Error::Status(status @ (401 | 403), _)) => {
                bail!("the hub answers {status}: check the name, and set HF_TOKEN if it is gated")
            }
            Err(error) => bail!("{error}"),
        }
    }
}

impl Snapshot {
    /// Puts the file in the folder, if the model has it.
    pub(crate) fn download(&self, file: &str) -> Result<()> {
        if self.hub.offline {
            return Ok(());
        }
        create(&self.root, &self.folder.join(file), || {
            let response = self.hub.ask("GET", &format!("{}/{file}", self.url))?;
            Ok(response.map(|response| {
                let bytes = response.header("content-length").and_then(|text| text.parse().ok());
                progress(self.hub.show_progress, &format!("downloading {file}"), bytes.unwrap_or(0))
                    .wrap_read(response.into_reader())
            }))
        })
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Writes a file whole or not at all, under a model's `root` in the cache. The ranks of a host take
/// turns, and only the first has to.
fn create<R: Read>(
    root: &Path,
    path: &Path,
    contents: impl FnOnce() -> Result<Option<R>>,
) -> Result<()> {
    let folder = path.parent().unwrap_or(root);
    let turn = fs::create_dir_all(folder).and_then(|()| File::create(root.join(".lock")));
    let turn = turn.with_context(|| format!("cannot write in {}", folder.display()))?;
    turn.lock()?;
    if !path.exists()
        && let Some(mut contents) = contents()?
    {
        let draft = root.join(".unfinished");
        let mut file = File::create(&draft)?;
        io::copy(&mut contents, &mut file)?;
        file.sync_all()?;
        fs::rename(draft, path)?;
    }
    Ok(())
}
