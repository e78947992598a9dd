//! The driver's eight devices, and their contexts.

use std::{cell::Cell, env, ffi::c_char, ptr};

const DEVICES: i32 = 8;
pub(crate) const NOT_SUPPORTED: i32 = 801;

/// What sets one kind of card apart.
#[derive(Clone, Copy)]
pub(crate) struct Card {
    name: &'static str,
    /// Ten times the major number, and the minor one.
    pub(crate) capability: i32,
    multiprocessors: i32,
    /// The most that a block may ask for, in KiB.
    pub(crate) shared_memory: i32,
}

const CARDS: [Card; 6] = [
    Card { name: "A100", capability: 80, multiprocessors: 108, shared_memory: 163 },
    Card { name: "A10", capability: 86, multiprocessors: 72, shared_memory: 99 },
    Card { name: "L40S", capability: 89, multiprocessors: 142, shared_memory: 99 },
    Card { name: "H100", capability: 90, multiprocessors: 132, shared_memory: 227 },
    Card { name: "B200", capability: 100, multiprocessors: 148, shared_memory: 227 },
    Card { name: "RTX 5090", capability: 120, multiprocessors: 170, shared_memory: 99 },
];

thread_local! {
    /// The device's number and one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

pub(crate) fn current_device() -> i32 {
    rule!(CONTEXT.get() > 0, "no context is current");
    CONTEXT.get() as i32 - 1
}

pub(crate) fn card() -> Card {
    let arch = env::var("SIMULATOR_ARCH").unwrap_or("sm_90".into());
    let card = CARDS.into_iter().find(|card| format!("sm_{}", card.capability) == arch);
    let card = card.unwrap_or_else(|| crate::breach(&format!("no card is {arch}")));
    let multiprocessors = crate::number("SIMULATOR_MULTIPROCESSORS");
    Card { multiprocessors: multiprocessors.unwrap_or(card.multiprocessors), ..card }
}

export! {
    fn cuInit(_flags: u32) {}
    fn cuDriverGetVersion(version: *mut i32) { *version = 13_020 }
    fn cuGetErrorString(error: i32, text: *mut *const c_char) {
        *text = match error {
            1 => c"invalid argument",
            2 => c"out of memory",
            209 => c"no kernel image is available for execution on the device",
            500 => c"named symbol not found",
            701 => c"too many resources requested for launch",
            719 => c"unspecified launch failure",
            _ => c"a stand-in's error",
        }.as_ptr()
    }
    fn cuGetErrorName(error: i32, text: *mut *const c_char) { cuGetErrorString(error, text); }
    // NVRTC asks any driver that it finds for its private functions, and does without them.
    fn cuGetExportTable(table: *mut usize, _id: usize) {
        *table = 0;
        return NOT_SUPPORTED;
    }
    fn cuDeviceGetCount(count: *mut i32) { *count = DEVICES }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) {
        rule!((0..DEVICES).contains(&ordinal), "there is no device {ordinal}");
        *device = ordinal;
    }
    fn cuDeviceGetName(name: *mut u8, room: i32, _device: i32) {
        let text = format!("simulated {}\0", card().name);
        rule!(text.len() <= room as usize, "the device's name has no room");
        ptr::copy(text.as_ptr(), name, text.len());
    }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, _device: i32) { *bytes = 2 << 30 }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, _device: i32) {
        *value = match attribute {
            1..=3 => 1024,     // threads in a block: all, in x and in y
            4 => 64,           // and in z
            5 => i32::MAX,     // blocks in x
            6 | 7 => 65535,    // and in y and z
            8 => 48 << 10,     // bytes of shared memory that a block has without asking
            10 => 32,          // threads in a warp
            16 => card().multiprocessors,
            75 => card().capability / 10,
            76 => card().capability % 10,
            97 => card().shared_memory << 10,
            115 => 1,          // whether there are memory pools
            _ => crate::breach(&format!("attribute {attribute} is unknown")),
        }
    }
    fn cuDeviceGetUuid(uuid: *mut [u8; 16], device: i32) { *uuid = [device as u8; 16] }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) { cuDeviceGetUuid(uuid, device); }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) { *context = device as usize + 1 }
    fn cuDevicePrimaryCtxRelease_v2(_device: i32) {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: usize) { CONTEXT.set(context) }
    fn cuCtxGetDevice(device: *mut i32) { *device = current_device() }
}
