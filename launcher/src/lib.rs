//! Places, starts and supervises the instances of a job.
