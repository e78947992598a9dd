//! Loading kernels, and launching them.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::{CString, c_int, c_uint},
    ptr,
    sync::{Arc, Mutex, OnceLock},
};

use super::{
    card::{Card, lock},
    disk_cache::DiskCache,
    driver::Handle,
    handle::Cuda,
    nvrtc::{Format, Nvrtc},
    source::{Source, source_file},
};
use crate::error::{Error, Result};

/// A kernel may have this much shared memory without asking.
const USUAL_SHARED_MEMORY: usize = 48 << 10;

pub(super) const GUARD: Source =
    Source { file: source_file!("guard.cu"), headers: &[], defines: Vec::new() };

/// A kernel that is loaded on a card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    handle: Handle,
    name: &'static str,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    /// In blocks.
    pub(crate) grid: [usize; 3],
    /// In each block.
    pub(crate) threads: usize,
    /// The bytes of dynamic shared memory for each block.
    pub(crate) shared: usize,
}

/// A [`Source`], for as long as the process lives. Two folders may have files of one name, so the length
/// of the text is part of it.
#[derive(PartialEq, Eq, Hash)]
struct Variant {
    name: &'static str,
    length: usize,
    defines: Vec<(&'static str, i64)>,
}

/// The modules of a card. None is unloaded.
#[derive(Default)]
pub(super) struct Modules {
    format: OnceLock<Format>,
    /// Each has a lock of its own, so threads compile a module once, and different ones side by side.
    loaded: Mutex<HashMap<Variant, Arc<Mutex<Option<Handle>>>>>,
    /// For each kernel that has asked for more than the usual shared memory, how much.
    shared_memory: Mutex<HashMap<Handle, usize>>,
}

impl Card {
    /// What the driver takes from this NVRTC, which a tiny module shows.
    ///
    /// Machine code comes first, since a driver cannot compile the PTX of an NVRTC that is newer than
    /// itself. It may refuse machine code all the same, as it does under `CUDA_FORCE_PTX_JIT`.
    pub(super) fn format(&self) -> Result<Format> {
        if let Some(&format) = self.modules.format.get() {
            return Ok(format);
        }
        let (nvrtc, properties) = (Nvrtc::get()?, &self.properties);
        let native = nvrtc.knows(properties.capability).then_some(Format::Cubin);
        let mut refusals = Vec::new();
        for format in native.into_iter().chain([Format::Ptx]) {
            match self.load(&GUARD, format) {
                Ok(_) => return Ok(*self.modules.format.get_or_init(|| format)),
                Err(Error::Device(reason)) => refusals.push(reason),
                Err(error) => return Err(error),
            }
        }
        let ([major, minor], driver) = (nvrtc.version, self.driver.version());
        Err(Error::Unsupported(format!(
            "{} cannot run what NVRTC {major}.{minor} compiles, with a driver for CUDA {}.{} ({}): \
             update the driver, or put the path of an NVRTC of its release in RING_ATTENTION_NVRTC",
            properties.name,
            driver / 1000,
            driver / 10 % 100,
            refusals.join("; ")
        )))
    }

    fn load(&self, source: &Source, format: Format) -> Result<Handle> {
        let (nvrtc, name) = (Nvrtc::get()?, source.file.name);
        let options = nvrtc.options(source, self.properties.capability, format);
        let files = source.headers.iter().chain([&source.file]);
        let files: Vec<_> = files.map(|file| (file.base_name(), file.text)).collect();
        let mut image =
            DiskCache::from_environment().get((&nvrtc.stamp, &options, files), || {
                let _span = tracing::info_span!("compile", name).entered();
                let compiled = nvrtc.run(source, &options, format)?;
                tracing::debug!(name, ?options, log = compiled.log, "compiled a module");
                Ok(compiled.image)
            })?;
        // PTX is read as a C string.
        image.push(0);
        let mut module = 0;
        // SAFETY: the image is NVRTC's, and the driver writes one handle.
        self.call(&format!("load {name} as {format:?}"), |cu| unsafe {
            (cu.load_module)(&mut module, image.as_ptr())
        })?;
        Ok(module)
    }
}

impl Cuda {
    /// The kernel of `source` that has this `extern "C"` name. The first use compiles it, or reads it
    /// from the disk.
    pub(crate) fn function(&self, source: &Source, entry: &'static str) -> Result<Function> {
        let (card, file) = (self.card, source.file);
        let variant =
            Variant { name: file.name, length: file.text.len(), defines: source.defines.clone() };
        let slot = lock(&card.modules.loaded).entry(variant).or_default().clone();
        let mut slot = lock(&slot);
        let module = match *slot {
            Some(module) => module,
            None => *slot.insert(card.load(source, card.format()?)?),
        };
        let (name, mut handle) = (CString::new(entry).unwrap_or_default(), 0);
        // SAFETY: the module is loaded, and the driver writes one handle.
        card.call("find a kernel", |cu| unsafe {
            (cu.get_function)(&mut handle, module, name.as_ptr())
        })?;
        Ok(Function { handle, name: entry })
    }

    /// Queues a kernel. An empty grid does nothing.
    ///
    /// # Safety
    ///
    /// The kernel's one parameter must have the layout of `P`, and the kernel must keep within buffers
    /// that are alive now.
    pub(crate) unsafe fn launch<P: Copy>(
        &self,
        function: Function,
        launch: Launch,
        params: &P,
    ) -> Result<()> {
        let (Launch { grid, threads, shared }, card) = (launch, self.card);
        if grid.contains(&0) {
            return Ok(());
        }
        let limits = [i32::MAX as usize, 65_535, 65_535];
        if grid.iter().zip(limits).any(|(&blocks, limit)| blocks > limit)
            || shared > card.properties.shared_memory
        {
            let name = function.name;
            return Err(Error::Exhausted(format!(
                "{name} with {launch:?} is too large for {self:?}"
            )));
        }
        if shared > USUAL_SHARED_MEMORY {
            self.allow_shared_memory(function, shared)?;
        }
        let [x, y, z] = grid.map(|blocks| blocks as c_uint);
        let (threads, shared) = (threads as c_uint, shared as c_uint);
        let (kernel, params) = (function.handle, [ptr::from_ref(params).cast()]);
        // SAFETY: the driver copies the parameter, for which the caller answers.
        let status = card.within(|cu| unsafe {
            (cu.launch)(
                kernel,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                self.stream,
                params.as_ptr(),
                ptr::null(),
            )
        })?;
        match status {
            0 => Ok(()),
            _ => card.driver.check(&format!("launch {}", function.name), status),
        }
    }

    /// The allowance only grows, since another thread may be about to launch the same kernel.
    fn allow_shared_memory(&self, function: Function, bytes: usize) -> Result<()> {
        const MAX_DYNAMIC_SHARED_SIZE: c_int = 8;
        let mut allowances = lock(&self.card.modules.shared_memory);
        let allowed = allowances.entry(function.handle).or_default();
        if *allowed < bytes {
            // SAFETY: the function is loaded.
            self.card.call("give a kernel its shared memory", |cu| unsafe {
                (cu.set_function_attribute)(
                    function.handle,
                    MAX_DYNAMIC_SHARED_SIZE,
                    bytes as c_int,
                )
            })?;
            *allowed = bytes;
        }
        Ok(())
    }
}
