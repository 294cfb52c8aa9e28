//! Where CPython keeps a thread's frames. `offsets.c` prints the rows of these tables.

use super::memory::Memory;

/// The offsets of fields, by the structure that has them.
pub(super) struct Layout {
    pub minor: u8,
    pub runtime_interpreters: u64,
    pub interpreter_threads: u64,
    pub thread_next: u64,
    pub thread_frame: u64,
    pub frame_previous: u64,
    pub frame_code: u64,
    pub frame_instruction: u64,
    pub code_file: u64,
    pub code_name: u64,
    pub code_first_line: u64,
    pub code_line_table: u64,
    pub code_instructions: u64,
    pub frame_owner: u64,
}

/// Where the runtime of Python 3.13 and later says whether it is free-threaded.
const FREE_THREADED: u64 = 16;

impl Layout {
    /// The layout of Python 3.`minor`, whose `_PyRuntime` is at `runtime`.
    pub fn of(minor: u8, memory: &Memory, runtime: u64) -> Result<Self, String> {
        let published = |places: [u64; 13]| match memory.word(runtime + FREE_THREADED) {
            Some(0) => Ok(places.map(|place| memory.word(runtime + place).unwrap_or(0))),
            _ => Err("the stacks of a free-threaded Python cannot be read"),
        };
        let row = match minor {
            8 | 9 => [32, 8, 8, 24, 24, 32, 104, 104, 112, 40, 120, 0, 0],
            10 => [32, 8, 8, 24, 24, 32, 96, 104, 112, 40, 120, 0, 0],
            11 => [40, 16, 8, 56, 48, 32, 56, 112, 120, 72, 136, 184, 69],
            12 => [40, 72, 8, 56, 8, 0, 56, 112, 120, 68, 136, 192, 70],
            // These publish their offsets in the runtime, at the places below.
            13 => published([
                40, 72, 168, 184, 232, 240, 248, 280, 288, 312, 304, 344, 264,
            ])?,
            14 => published([
                40, 72, 192, 208, 256, 264, 272, 320, 328, 352, 344, 384, 288,
            ])?,
            _ => {
                return Err(format!(
                    "stacks need Python 3.8 to 3.14, and it has 3.{minor}"
                ));
            }
        };
        Ok(Self {
            minor,
            runtime_interpreters: row[0],
            interpreter_threads: row[1],
            thread_next: row[2],
            thread_frame: row[3],
            frame_previous: row[4],
            frame_code: row[5],
            frame_instruction: row[6],
            code_file: row[7],
            code_name: row[8],
            code_first_line: row[9],
            code_line_table: row[10],
            code_instructions: row[11],
            frame_owner: row[12],
        })
    }
}
