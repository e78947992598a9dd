//! A folder to run the program in, under a watchdog.

use std::{
    fs::{self, File},
    io::{Read, Seek},
    path::PathBuf,
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tempfile::TempDir;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Vec<f64>,
}

impl Tensor {
    pub(crate) fn new(dtype: Dtype, shape: &[usize], values: &[f64]) -> Self {
        Self { dtype, shape: shape.to_vec(), values: values.to_vec() }
    }

    /// Varied values that every float type holds exactly.
    pub(crate) fn waves(dtype: Dtype, shape: &[usize], seed: usize) -> Self {
        let wave = |index: usize| (((index * 7 + seed) as f64).sin() * 32.0).round() / 32.0;
        Self::new(dtype, shape, &(0..shape.iter().product()).map(wave).collect::<Vec<_>>())
    }

    fn bytes(&self) -> Vec<u8> {
        let encode = |&value: &f64| match self.dtype {
            Dtype::F64 => value.to_le_bytes().to_vec(),
            Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
            Dtype::F16 => half::f16::from_f64(value).to_le_bytes().to_vec(),
            _ => (value as i64).to_le_bytes()[..self.dtype.bitsize() / 8].to_vec(),
        };
        self.values.iter().flat_map(encode).collect()
    }
}

pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let name = |entry: std::io::Result<fs::DirEntry>| {
            entry.unwrap().file_name().into_string().unwrap()
        };
        let mut names: Vec<_> = fs::read_dir(self.0.path()).unwrap().map(name).collect();
        names.sort();
        names
    }

    /// Writes the file `in`.
    pub(crate) fn save(&self, tensors: &[(&str, Tensor)]) {
        let bytes: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.bytes()).collect();
        let views = tensors.iter().zip(&bytes).map(|((name, tensor), bytes)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), bytes).unwrap())
        });
        fs::write(self.path("in"), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// Reads from the file `out`.
    pub(crate) fn load(&self, name: &str) -> Tensor {
        let bytes = fs::read(self.path("out")).unwrap();
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        let decode = |bytes: &[u8]| match view.dtype() {
            Dtype::F64 => f64::from_le_bytes(bytes.try_into().unwrap()),
            Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
            Dtype::F16 => half::f16::from_le_bytes(bytes.try_into().unwrap()).into(),
            _ => half::bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        };
        let values: Vec<_> = view.data().chunks(view.dtype().bitsize() / 8).map(decode).collect();
        Tensor::new(view.dtype(), view.shape(), &values)
    }

    /// Starts the program. Words of the form `NAME=value` set variables.
    pub(crate) fn start(&self, words: &str) -> Running {
        self.start_under(&[], words)
    }

    /// Starts the program as the last argument of a launcher, which is given the search path.
    pub(crate) fn start_under(&self, launcher: &[&str], words: &str) -> Running {
        let line = [launcher, &[env!("CARGO_BIN_EXE_ring-attention")]].concat();
        let mut command = Command::new(line[0]);
        command.args(&line[1..]).env_clear().current_dir(self.0.path());
        command.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
        // Otherwise a job with no secret would leave a key file in the user's home folder.
        command.env("COMM_KEY_FILE", concat!(env!("CARGO_TARGET_TMPDIR"), "/key"));
        for word in words.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        let streams = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(streams[0].try_clone().unwrap()).stderr(streams[1].try_clone().unwrap());
        Running { child: command.spawn().unwrap(), streams }
    }

    /// `run in --output out`, with these flags.
    pub(crate) fn run(&self, flags: &str) -> Finished {
        self.start(&format!("run in --output out {flags}")).finish()
    }
}

/// Polls until there is a value.
#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) struct Running {
    pub(crate) child: Child,
    streams: [File; 2],
}

impl Running {
    pub(crate) fn finish(mut self) -> Finished {
        let code = eventually("the program's end", || self.child.try_wait().unwrap()).code();
        let [stdout, stderr] = self.streams.each_mut().map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Finished { code, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn failed(self, code: i32, text: &str) {
        assert_eq!((self.code, &*self.stdout), (Some(code), ""), "{self:?}");
        assert!(self.stderr.contains(text), "no {text:?} in {self:?}");
    }
}

/// q `[2, 4, 9, 3]`, k `[2, 2, 9, 3]` and v `[2, 2, 9, 5]`.
pub(crate) fn qkv(dtype: Dtype) -> Vec<(&'static str, Tensor)> {
    let shapes = [("q", [2, 4, 9, 3]), ("k", [2, 2, 9, 3]), ("v", [2, 2, 9, 5])];
    (0..)
        .zip(shapes)
        .map(|(seed, (name, shape))| (name, Tensor::waves(dtype, &shape, seed)))
        .collect()
}

/// One head of size 1, with a token for each value.
pub(crate) fn column(values: &[f64]) -> Tensor {
    Tensor::new(Dtype::F32, &[1, 1, values.len(), 1], values)
}
