// Answers from an export as TF Serving does: its loader, XLA turned off, and no Python.
//
//   loader EXPORT [OP_LIBRARY...] < lines
//
// Prints each line's status, score and text, with tabs between them.

#include <dlfcn.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "tensorflow/cc/saved_model/loader.h"

namespace tensorflow {
// The server's `main` calls this. Its header pulls in much of XLA.
void DisableXlaCompilation();
}  // namespace tensorflow

namespace {

[[noreturn]] void Fail(const std::string& message) {
  std::cerr << "error: " << message << std::endl;
  std::_Exit(1);
}

void Check(const absl::Status& status) {
  if (!status.ok()) Fail(std::string(status.message()));
}

tensorflow::Tensor ReadBatch(std::istream& stream) {
  std::vector<std::string> rows;
  std::string row;
  while (std::getline(stream, row)) rows.push_back(row);
  const int64_t count = rows.size();
  tensorflow::Tensor batch(tensorflow::DT_STRING, {count});
  std::copy(rows.begin(), rows.end(), batch.vec<tensorflow::tstring>().data());
  return batch;
}

void Answer(const tensorflow::SavedModelBundleLite& model, const tensorflow::Tensor& batch) {
  const tensorflow::SignatureDef& signature = model.GetSignatures().at("serving_default");
  std::vector<std::string> wanted;
  for (const char* name : {"status", "score", "text"}) {
    wanted.push_back(signature.outputs().at(name).name());
  }
  std::vector<tensorflow::Tensor> columns;
  const std::string& input = signature.inputs().at("text").name();
  Check(model.GetSession()->Run({{input, batch}}, wanted, {}, &columns));
  for (int64_t row = 0; row < batch.NumElements(); ++row) {
    std::cout << columns[0].vec<int32_t>()(row) << '\t' << columns[1].vec<float>()(row) << '\t'
              << columns[2].vec<tensorflow::tstring>()(row) << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 2) Fail("usage: loader EXPORT [OP_LIBRARY...] < lines");
  // The server has these linked in. Either way, their static initializers register the ops.
  for (char** library = arguments + 2; *library != nullptr; ++library) {
    if (dlopen(*library, RTLD_NOW | RTLD_GLOBAL) == nullptr) Fail(dlerror());
  }
  if (dlsym(RTLD_DEFAULT, "Py_Initialize") != nullptr) Fail("Python is in the process");
  tensorflow::DisableXlaCompilation();

  tensorflow::SavedModelBundleLite model;
  Check(tensorflow::LoadSavedModel({}, {}, arguments[1], {"serve"}, &model));
  Answer(model, ReadBatch(std::cin));
}
