//! Downloads from the Hugging Face hub, into the cache that `transformers` uses too.
//!
//! The crate hf-hub is not used, because a rank would wait only ten seconds for another's download, and
//! for ever for a server that has gone silent.

use std::{
    env,
    fs::{self, File, TryLockError},
    io::{self, Read},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ureq::Response;

use crate::{client::Client, proxy::Proxies, report::progress};

pub(crate) struct Hub {
    pub(crate) endpoint: String,
    pub(crate) cache: PathBuf,
    pub(crate) client: Client,
    pub(crate) offline: bool,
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
            client: Client {
                token: token.map(|token| token.trim().into()),
                proxies: Proxies::new(|name| env::var(name).ok()),
                patience: Duration::from_secs(300),
                pause: Duration::from_secs(1),
            },
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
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
            // A renamed model redirects to its new name. The answer with the commit may redirect too.
            let url = format!("{resolve}/main/config.json");
            let response = self.client.ask("HEAD", &url, |answer| commit_of(answer).is_some())?;
            let response = response.context("the hub has no such model")?;
            let commit = commit_of(&response).context("the hub names no commit")?;
            self.create(&root, &main, || Ok(Some(commit.as_bytes())))?;
        }
        let commit = fs::read_to_string(&main)?.trim().to_owned();
        ensure!(is_commit(&commit), "{} names no commit: remove it", main.display());
        let (folder, url) = (root.join("snapshots").join(&commit), format!("{resolve}/{commit}"));
        Ok(Snapshot { hub: self, folder, root, url })
    }

    /// Writes a file whole or not at all, under a model's `root` in the cache. The ranks of a host take
    /// turns, and only the first has to.
    fn create<R: Read>(
        &self,
        root: &Path,
        path: &Path,
        contents: impl FnOnce() -> Result<Option<R>>,
    ) -> Result<()> {
        let folder = path.parent().unwrap_or(root);
        let turn = fs::create_dir_all(folder).and_then(|()| File::create(root.join(".lock")));
        let turn = turn.with_context(|| format!("cannot write in {}", folder.display()))?;
        let draft = root.join(".unfinished");
        self.wait_for(&turn, &draft)?;
        if !path.exists()
            && let Some(mut contents) = contents()?
        {
            let mut file = File::create(&draft)?;
            io::copy(&mut contents, &mut file)?;
            file.sync_all()?;
            fs::rename(draft, path)?;
        }
        Ok(())
    }

    /// Takes the lock, waiting for as long as its holder's `draft` grows. It outwaits one
    /// stalled request of the holder.
    fn wait_for(&self, lock: &File, draft: &Path) -> Result<()> {
        let (mut size, mut since) = (None, Instant::now());
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
                outcome => return Ok(outcome?),
            }
            let now = fs::metadata(draft).ok().map(|facts| facts.len());
            if now != size {
                (size, since) = (now, Instant::now());
            }
            ensure!(
                since.elapsed() < 2 * self.client.patience,
                "another process is downloading this model, and makes no progress"
            );
        }
    }
}

impl Snapshot {
    /// Puts the file in the folder, if the model has it.
    pub(crate) fn download(&self, file: &str) -> Result<()> {
        if self.hub.offline {
            return Ok(());
        }
        self.hub.create(&self.root, &self.folder.join(file), || {
            let response =
                self.hub.client.ask("GET", &format!("{}/{file}", self.url), |_| false)?;
            Ok(response.map(|response| {
                let bytes = response.header("content-length").and_then(|text| text.parse().ok());
                progress(self.hub.show_progress, &format!("downloading {file}"), bytes.unwrap_or(0))
                    .wrap_read(response.into_reader())
            }))
        })
    }
}

fn commit_of(response: &Response) -> Option<&str> {
    response.header("x-repo-commit").filter(|commit| is_commit(commit))
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
