//! Reads the frames of a running CPython from outside. The process is neither stopped nor signalled.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::NativeEndian;
use nix::unistd::Pid;

use super::layout::Layout;
use super::memory::Memory;
use super::{Frame, lines};
use crate::sys::descendants;

/// A running thread may change its frames while they are read.
const ATTEMPTS: usize = 20;
const MAX_THREADS: usize = 256;
/// A deeper stack keeps its innermost frames.
const MAX_FRAMES: usize = 200;
/// In a `bytes` or `str` object.
const LENGTH: u64 = 16;

/// Keeps what it learns of each Python binary, for the next process.
#[derive(Default)]
pub(super) struct Reader {
    binaries: HashMap<PathBuf, Option<Binary>>,
}

/// Addresses are counted from where the file is loaded.
#[derive(Clone, Copy)]
struct Binary {
    runtime: u64,
    version: Option<u64>,
}

impl Reader {
    /// The frames of each thread, from the oldest thread and the outermost call. A process that is
    /// no Python has none.
    pub fn threads_of(&mut self, pid: Pid) -> Result<Vec<Vec<Frame>>, String> {
        let found = descendants::mapped_files(pid)
            .into_iter()
            .find_map(|(path, base)| {
                let name = path.file_name()?.to_str()?;
                let version = name.trim_start_matches("lib").strip_prefix("python")?;
                let named_minor = (version.strip_prefix("3."))
                    .and_then(|it| it.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
                let binary = self.binaries.entry(path.clone());
                Some((
                    (*binary.or_insert_with(|| Binary::at(&path)))?,
                    base,
                    named_minor,
                ))
            });
        let Some((binary, base, named_minor)) = found else {
            return Ok(Vec::new());
        };
        let memory = Memory::of(pid).map_err(|error| {
            format!("its memory cannot be read: {error}; see the sysctl kernel.yama.ptrace_scope")
        })?;
        let stated_minor = binary.version.and_then(|it| memory.int(base + it));
        let minor = (stated_minor.map(|version| (version >> 16) as u8))
            .or(named_minor)
            .ok_or("its version of Python is unknown")?;
        let layout = Layout::of(minor, &memory, base + binary.runtime)?;
        let python = Python { memory, layout };
        (0..ATTEMPTS)
            .find_map(|_| python.threads(base + binary.runtime))
            .ok_or("its stacks changed while they were read".into())
    }
}

impl Binary {
    fn at(path: &Path) -> Option<Self> {
        let mut file = ElfStream::<NativeEndian, _>::open_stream(File::open(path).ok()?).ok()?;
        let mut segments = file.segments().iter();
        let first = segments.find(|it| it.p_type == elf::abi::PT_LOAD)?;
        let base = first.p_vaddr - first.p_offset;
        let (symbols, names) = file.dynamic_symbol_table().ok()??;
        let address_of = |name: &str| {
            let is_named = |at: u32| names.get(at as usize).is_ok_and(|own| own == name);
            let symbol = (symbols.iter()).find(|it| !it.is_undefined() && is_named(it.st_name))?;
            symbol.st_value.checked_sub(base)
        };
        Some(Self {
            runtime: address_of("_PyRuntime")?,
            version: address_of("Py_Version"),
        })
    }
}

struct Python {
    memory: Memory,
    layout: Layout,
}

impl Python {
    fn threads(&self, runtime: u64) -> Option<Vec<Vec<Frame>>> {
        let Self { memory, layout } = self;
        let mut threads = Vec::new();
        let mut thread = match memory.word(runtime + layout.runtime_interpreters)? {
            0 => 0,
            interpreter => memory.word(interpreter + layout.interpreter_threads)?,
        };
        while thread != 0 && threads.len() < MAX_THREADS {
            threads.push(self.frames(thread)?);
            thread = memory.word(thread + layout.thread_next)?;
        }
        threads.reverse();
        Some(threads)
    }

    fn frames(&self, thread: u64) -> Option<Vec<Frame>> {
        /// From this owner on, a frame only marks a call from C.
        const NOT_PYTHONS: u8 = 3;
        let Self { memory, layout } = self;
        let mut frame = memory.word(thread + layout.thread_frame)?;
        // These versions reach it through a `_PyCFrame`.
        match layout.minor {
            11 => frame = memory.word(frame + 8)?,
            12 => frame = memory.word(frame)?,
            _ => {}
        }
        let mut frames = Vec::new();
        for _ in 0..2 * MAX_FRAMES {
            if frame == 0 || frames.len() == MAX_FRAMES {
                break;
            }
            if layout.minor < 12 || memory.array(frame + layout.frame_owner)? < [NOT_PYTHONS] {
                frames.push(self.frame(frame)?);
            }
            frame = memory.word(frame + layout.frame_previous)?;
        }
        frames.reverse();
        Some(frames)
    }

    fn frame(&self, frame: u64) -> Option<Frame> {
        let Self { memory, layout } = self;
        // Python 3.14 keeps a tag in the lowest bits.
        let code = memory.word(frame + layout.frame_code)? & !3;
        let instruction = frame + layout.frame_instruction;
        let target = match layout.minor {
            ..=9 => i64::from(memory.int(instruction)?),
            10 => 2 * i64::from(memory.int(instruction)?),
            _ => memory.word(instruction)? as i64 - (code + layout.code_instructions) as i64,
        };
        let table = memory.word(code + layout.code_line_table)?;
        let table = memory.bytes(table + 32, memory.word(table + LENGTH)?)?;
        let first_line = i64::from(memory.int(code + layout.code_first_line)?);
        Some(Frame {
            function: self.text(memory.word(code + layout.code_name)?)?,
            file: self.text(memory.word(code + layout.code_file)?)?,
            line: (first_line + lines::offset_of(layout.minor, &table, target))
                .try_into()
                .ok()?,
        })
    }

    /// A `str` whose characters follow its header, as those of a code object do.
    fn text(&self, object: u64) -> Option<String> {
        let [state] = self.memory.array(object + 32)?;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        if !is_compact || ![1, 2, 4].contains(&width) {
            return None;
        }
        let header = match (self.layout.minor, is_ascii) {
            (..=11, true) => 48,
            (..=11, false) => 72,
            (_, true) => 40,
            (_, false) => 56,
        };
        let length = self.memory.word(object + LENGTH)?.min(4096) * u64::from(width);
        let units = self.memory.bytes(object + header, length)?;
        let character = |unit: &[u8]| {
            let code = (unit.iter().rev()).fold(0, |code, &byte| code << 8 | u32::from(byte));
            char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(units.chunks(width.into()).map(character).collect())
    }
}
