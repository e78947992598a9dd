//! The calls that concern kernels. The stand-in has those for devices, memory and streams.
#![allow(unsafe_code)]

mod tensor_map;

use std::{
    env,
    ffi::{CStr, c_char},
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::Path,
    slice,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    Result, breach,
    cuda::{card, current_device},
    instructions,
    machine::{self, Kernel, Launch, Outcome, Settings},
    ptx, report,
    streams::{FAILURE, stream},
};

const INVALID_VALUE: i32 = 1;
const NO_BINARY_FOR_GPU: i32 = 209;
const NOT_FOUND: i32 = 500;
const OUT_OF_RESOURCES: i32 = 701;
const LAUNCH_FAILED: i32 = 719;
const MAX_DYNAMIC_SHARED_SIZE: i32 = 8;
/// The bytes of shared memory that a block has without asking.
const PLAIN_SHARED: usize = 48 << 10;

struct Module(Vec<Function>);

struct Function {
    kernel: Kernel,
    device: i32,
    /// The most dynamic shared memory that a launch may have.
    dynamic_shared: AtomicUsize,
}

static LAUNCHES: AtomicUsize = AtomicUsize::new(0);

/// Gives the driver's code for an error, and says on the side what a card would leave to a guess.
#[allow(clippy::print_stderr)]
fn refuse(code: i32, reason: &str) -> i32 {
    eprintln!("simulator: {reason}");
    code
}

/// Writes a module into the folder `SIMULATOR_PTX`.
fn keep(text: &str) {
    if let Some(folder) = env::var_os("SIMULATOR_PTX") {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(text);
        fs::write(Path::new(&folder).join(format!("{hash:016x}.ptx")), text).unwrap();
    }
}

/// A target such as `sm_90a` runs on no other card, and a plain one on later cards too.
fn runs_here(target: &str) -> bool {
    let number = target.trim_start_matches("sm_");
    match number.strip_suffix('a') {
        Some(exact) => exact.parse() == Ok(card().capability),
        None => number.parse().is_ok_and(|least: i32| least <= card().capability),
    }
}

impl Function {
    fn new(kernel: Kernel) -> Self {
        rule!(kernel.static_shared <= PLAIN_SHARED, "{} has too much shared memory", kernel.name);
        let dynamic_shared = AtomicUsize::new(PLAIN_SHARED - kernel.static_shared);
        Self { kernel, device: current_device(), dynamic_shared }
    }

    fn check(&self, Launch { grid, block, shared, .. }: &Launch) -> Result<()> {
        let within =
            |sizes: &[u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&sizes[i]));
        ensure!(within(grid, [i32::MAX as u32, 65535, 65535]), "a grid of {grid:?}");
        let fits = within(block, [1024, 1024, 64])
            && self.kernel.threads.contains(&block.iter().product());
        ensure!(fits, "a block of {block:?}, where it takes {:?} threads", self.kernel.threads);
        let most = self.dynamic_shared.load(Relaxed);
        ensure!(
            *shared <= most,
            "{shared} bytes of dynamic shared memory, where it may have {most}"
        );
        Ok(())
    }
}

export! {
    fn cuModuleLoadData(module: *mut &'static Module, image: *const c_char) {
        let image = CStr::from_ptr(image).to_bytes();
        if image.starts_with(b"\x7fELF") {
            return NO_BINARY_FOR_GPU;
        }
        let text = String::from_utf8_lossy(image);
        keep(&text);
        let parsed = ptx::parse(&text).unwrap_or_else(|error| breach(&error));
        if !runs_here(parsed.target) {
            return refuse(NO_BINARY_FOR_GPU, &format!("this card does not run {}", parsed.target));
        }
        let kernels = instructions::decode(&parsed, &text).unwrap_or_else(|error| breach(&error));
        // A stream may run a kernel after its module is unloaded, so none is ever freed.
        module.write(Box::leak(Box::new(Module(kernels.into_iter().map(Function::new).collect()))));
    }
    fn cuModuleUnload(_module: usize) {}
    fn cuModuleGetFunction(function: *mut &'static Function, module: &'static Module, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let Some(found) = module.0.iter().find(|function| function.kernel.name == name) else { return NOT_FOUND };
        function.write(found);
    }
    fn cuFuncSetAttribute(function: &'static Function, attribute: i32, value: i32) {
        rule!(attribute == MAX_DYNAMIC_SHARED_SIZE, "attribute {attribute} of a function is unknown");
        let most = (card().shared_memory << 10) - function.kernel.static_shared as i32;
        if !(0..=most).contains(&value) {
            return refuse(INVALID_VALUE, &format!("{} asks for {value} bytes of shared memory, of {most}", function.kernel.name));
        }
        function.dynamic_shared.store(value as usize, Relaxed);
    }
    fn cuLaunchKernel(
        function: &'static Function, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32,
        shared: u32, handle: usize, arguments: *const *const u8, extra: usize
    ) {
        if crate::overdue("launch", &LAUNCHES) == Some(0) {
            return OUT_OF_RESOURCES;
        }
        let (kernel, stream) = (&function.kernel, stream(handle));
        rule!(extra == 0, "arguments in one buffer are not simulated");
        rule!(function.device == stream.device, "{} is loaded on another device than its stream's", kernel.name);
        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (index, place) in kernel.parameters.iter().enumerate() {
            parameters[place.clone()].copy_from_slice(slice::from_raw_parts(*arguments.add(index), place.len()));
        }
        let (grid, block, settings) = ([x, y, z], [width, height, depth], Settings::from_environment());
        let launch = Launch { grid, block, shared: shared as usize, parameters, settings };
        if let Err(error) = function.check(&launch) {
            return refuse(INVALID_VALUE, &format!("{} is launched with {error}", kernel.name));
        }
        let log = env::var_os("SIMULATOR_LOG");
        stream.enqueue(&kernel.name, move |operation| {
            if FAILURE.load(Relaxed) != 0 {
                return;
            }
            match machine::run(kernel, &launch, operation) {
                Outcome::Done(counts) => log.iter().for_each(|path| report::append(path, kernel, &launch, &counts)),
                Outcome::Trap(place) => FAILURE.store(refuse(LAUNCH_FAILED, &place), Relaxed),
                Outcome::Fault(fault) => breach(&fault),
            }
        });
        return FAILURE.load(Relaxed);
    }
}
