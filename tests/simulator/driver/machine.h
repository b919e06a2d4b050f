/* The simulated machine, as machines.py describes it in SIM_* variables. `gpu` counts all GPUs of the machine;
   `device` counts those that CUDA_VISIBLE_DEVICES leaves. */
#include <stdbool.h>
#include <stddef.h>

#define MOST_GPUS 8
#define MIB ((size_t)1 << 20)
#define STATE_PATH_SIZE 1024

const char *sim_text(const char *variable);
long sim_number(const char *variable);
bool sim_is(const char *variable, const char *value);
size_t sim_total_bytes(void);
size_t sim_taken_bytes(int gpu);

/* Marks are files in the folder that the machine's processes share. `sim_mark` is false if it was already there. */
bool sim_mark(const char *name, int number);
bool sim_is_marked(const char *name, int number);
