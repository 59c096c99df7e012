#ifndef TOOLS_OPENBLAS_H
#define TOOLS_OPENBLAS_H

/* Sets the variables that OpenBLAS reads as it loads. Call it before any thread is started. */
void set_openblas_environment(void);

#endif
