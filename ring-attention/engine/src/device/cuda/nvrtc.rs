//! NVIDIA's run-time compiler: finding it, and calling it. It needs no driver.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_int},
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use libloading::Library;

use super::{
    card::{Capability, OLDEST},
    driver::{Driver, Handle, functions},
    source::{Source, SourceFile},
};
use crate::error::{Error, Result};

/// The major releases that the kernels are written for, newest first.
const RELEASES: [c_int; 2] = [13, 12];

functions!(Api {
    get_version = nvrtcVersion(*mut c_int, *mut c_int);
    count_architectures = nvrtcGetNumSupportedArchs(*mut c_int);
    get_architectures = nvrtcGetSupportedArchs(*mut c_int);
    create = nvrtcCreateProgram(
        *mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
    );
    destroy = nvrtcDestroyProgram(*mut Handle);
    compile = nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    log_size = nvrtcGetProgramLogSize(Handle, *mut usize);
    log = nvrtcGetProgramLog(Handle, *mut u8);
    ptx_size = nvrtcGetPTXSize(Handle, *mut usize);
    ptx = nvrtcGetPTX(Handle, *mut u8);
    cubin_size = nvrtcGetCUBINSize(Handle, *mut usize);
    cubin = nvrtcGetCUBIN(Handle, *mut u8);
});

/// What a module is compiled to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// Machine code. Any driver of NVRTC's major release loads it.
    Cubin,
    /// Text, which the driver compiles further. It must be at least as new as NVRTC.
    Ptx,
}

pub(super) struct Compiled {
    pub(super) image: Vec<u8>,
    /// The compiler's warnings, and for a cubin the registers and spills of each kernel.
    pub(super) log: String,
}

pub(super) struct Nvrtc {
    api: Api,
    pub(super) version: [c_int; 2],
    /// The compute capabilities that it knows, times ten.
    architectures: Vec<c_int>,
    /// The PTX of an empty file. Its header names the very build of NVRTC, which the version does not.
    pub(super) stamp: Vec<u8>,
}

impl Nvrtc {
    pub(super) fn get() -> Result<&'static Self> {
        // A failure is not kept, because a framework may load its copy later.
        static NVRTC: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = NVRTC.get() {
            return Ok(nvrtc);
        }
        let mut nvrtc = Self::load().map_err(Error::Unsupported)?;
        let file = SourceFile { name: "empty.cu", text: "" };
        let empty = Source { file, headers: &[], defines: Vec::new() };
        let options = nvrtc.options(&empty, OLDEST, Format::Ptx);
        nvrtc.stamp = nvrtc.run(&empty, &options, Format::Ptx)?.image;
        Ok(NVRTC.get_or_init(|| nvrtc))
    }

    fn load() -> Result<Self, String> {
        let library = Box::leak(Box::new(find()?));
        let api =
            Api::find(library).map_err(|name| format!("NVRTC is unusable: it has no {name}"))?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: they write three integers, and then as many as the second has counted.
        let architectures = unsafe {
            (api.get_version)(&mut major, &mut minor);
            (api.count_architectures)(&mut count);
            let mut all = vec![0; count.max(0) as usize];
            (api.get_architectures)(all.as_mut_ptr());
            all
        };
        match major {
            12.. => Ok(Self { api, version: [major, minor], architectures, stamp: Vec::new() }),
            _ => Err(format!("NVRTC {major}.{minor} is too old: the kernels need 12.0 or later")),
        }
    }

    /// Whether it can make machine code for such a GPU.
    pub(super) fn knows(&self, Capability { major, minor }: Capability) -> bool {
        self.architectures.contains(&((major * 10 + minor) as c_int))
    }

    pub(super) fn options(
        &self,
        source: &Source,
        capability: Capability,
        format: Format,
    ) -> Vec<String> {
        // A GPU that is newer than NVRTC takes the PTX of the oldest that the kernels are written for.
        let Capability { major, minor } = if self.knows(capability) { capability } else { OLDEST };
        // Hopper's own instructions need a target whose code no later GPU can run.
        let number = format!("{major}{minor}{}", if (major, minor) == (9, 0) { "a" } else { "" });
        let mut options = vec!["--std=c++17".into()];
        options.extend(match format {
            Format::Cubin => vec![format!("-arch=sm_{number}"), "--ptxas-options=-v".into()],
            Format::Ptx => vec![format!("-arch=compute_{number}")],
        });
        // Its own cache starts the driver, and gives no log.
        options.extend((self.version >= [12, 9]).then(|| "--no-cache".into()));
        options.extend(source.defines.iter().map(|(name, value)| format!("-D{name}={value}")));
        options
    }

    pub(super) fn run(
        &self,
        source: &Source,
        options: &[String],
        format: Format,
    ) -> Result<Compiled> {
        let (api, name) = (&self.api, source.file.base_name());
        let main = Strings::new([source.file.text, name]);
        let texts = Strings::new(source.headers.iter().map(|header| header.text));
        let names = Strings::new(source.headers.iter().map(|header| header.base_name()));
        let (flags, mut program) = (Strings::new(options.iter().map(String::as_str)), 0);
        let read = |program, size: Getter<usize>, get: Getter<u8>| {
            let mut length = 0;
            // SAFETY: the first writes one size, and the second so many bytes.
            unsafe {
                size(program, &mut length);
                let mut bytes = vec![0; length.max(1)];
                get(program, bytes.as_mut_ptr());
                bytes
            }
        };
        let text = |mut bytes: Vec<u8>| {
            bytes.pop_if(|last| *last == 0);
            bytes
        };
        let (headers, [code, file]) = (texts.count(), [0, 1].map(|index| main.pointers[index]));
        let (texts, names) = (texts.pointers.as_ptr(), names.pointers.as_ptr());
        // SAFETY: all the strings outlive the program, and each list has the length that is given.
        let status = unsafe {
            match (api.create)(&mut program, code, file, headers, texts, names) {
                0 => (api.compile)(program, flags.count(), flags.pointers.as_ptr()),
                status => status,
            }
        };
        let log = String::from_utf8_lossy(&text(read(program, api.log_size, api.log))).into_owned();
        let image = (status == 0).then(|| match format {
            Format::Cubin => read(program, api.cubin_size, api.cubin),
            Format::Ptx => text(read(program, api.ptx_size, api.ptx)),
        });
        // SAFETY: it is not used again. One that was never made is null, which NVRTC refuses.
        unsafe { (api.destroy)(&mut program) };
        let ([major, minor], options) = (self.version, options.join(" "));
        match image {
            Some(image) => Ok(Compiled { image, log }),
            None => Err(Error::Device(format!(
                "NVRTC {major}.{minor} could not compile {name} with {options} (error {status}): {}",
                log.trim()
            ))),
        }
    }
}

type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> c_int;

/// An array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owned: Vec<_> =
            texts.into_iter().map(|text| CString::new(text).unwrap_or_default()).collect();
        Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}

/// The library at `RING_ATTENTION_NVRTC`. Or else the first that the driver can load the code of: a copy
/// that the process has loaded, such as PyTorch's, the Python environment's, the system's or the toolkit's.
fn find() -> Result<Library, String> {
    // SAFETY: loading runs the library's initialisers, which is what the user asks for.
    let open = |path: &Path| unsafe { Library::new(path) };
    if let Some(path) = env::var_os("RING_ATTENTION_NVRTC").filter(|path| !path.is_empty()) {
        return open(path.as_ref()).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("NVRTC does not load from RING_ATTENTION_NVRTC: {cause}")
        });
    }
    let newest = Driver::get().map_or(RELEASES[0], |driver| driver.version() / 1000);
    let usable = RELEASES.into_iter().filter(|&release| release <= newest);
    let names: Vec<_> = usable.map(|release| format!("libnvrtc.so.{release}")).collect();
    let installed = || {
        let mut paths =
            folders().flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        paths.find_map(|path| open(&path).ok())
    };
    names.iter().find_map(|name| loaded(name)).or_else(installed).ok_or_else(|| {
        let package = if newest > 12 { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" };
        format!(
            "NVRTC ({}) does not load: install it, as with `pip install {package}` in an active \
             environment, or put its path in RING_ATTENTION_NVRTC",
            names.join(" or ")
        )
    })
}

/// Where NVRTC may be. The empty path stands for the system's own search.
fn folders() -> impl Iterator<Item = PathBuf> {
    let roots =
        |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let pythons = roots(["VIRTUAL_ENV", "CONDA_PREFIX"])
        .flat_map(|root| fs::read_dir(root.join("lib")).into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let wheels = pythons.flat_map(|python| {
        ["cu13/lib", "cuda_nvrtc/lib"]
            .map(|own| python.path().join("site-packages/nvidia").join(own))
    });
    let toolkits = roots(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into()]);
    wheels.chain([PathBuf::new()]).chain(toolkits.map(|root| root.join("lib64")))
}

#[cfg(target_os = "linux")]
fn loaded(name: &str) -> Option<Library> {
    use libloading::os::unix::{self, RTLD_LAZY};
    // SAFETY: it loads nothing new.
    unsafe { unix::Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok().map(Into::into)
}

#[cfg(not(target_os = "linux"))]
fn loaded(_: &str) -> Option<Library> {
    None
}
