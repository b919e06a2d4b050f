#include "machine.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *sim_text(const char *variable) { return getenv(variable) ?: ""; }

long sim_number(const char *variable) { return atol(sim_text(variable)); }

bool sim_is(const char *variable, const char *value) { return strcmp(sim_text(variable), value) == 0; }

size_t sim_total_bytes(void) { return sim_number("SIM_MIB") * MIB; }

size_t sim_taken_bytes(int gpu) {
  char *rest = (char *)sim_text("SIM_TAKEN_MIB");
  size_t mib = 0;
  for (int each = 0; each <= gpu; each++) mib = strtol(rest, &rest, 10);
  return mib * MIB;
}

static void mark_path(char *path, const char *name, int number) {
  snprintf(path, STATE_PATH_SIZE, "%s/%s-%d", sim_text("SIM_STATE"), name, number);
}

bool sim_mark(const char *name, int number) {
  char path[STATE_PATH_SIZE];
  mark_path(path, name, number);
  int file = open(path, O_CREAT | O_EXCL | O_WRONLY, 0600);
  return file >= 0 && close(file) == 0;
}

bool sim_is_marked(const char *name, int number) {
  char path[STATE_PATH_SIZE];
  mark_path(path, name, number);
  return access(path, F_OK) == 0;
}
