#ifndef FARSTEP_KERNELS_ON_GPU_H_
#define FARSTEP_KERNELS_ON_GPU_H_

// Marks a function that nvcc compiles for the GPU, and any other compiler for the CPU.
#ifdef __CUDACC__
#define FARSTEP_ON_GPU __device__
#else
#define FARSTEP_ON_GPU
#endif

#endif  // FARSTEP_KERNELS_ON_GPU_H_
